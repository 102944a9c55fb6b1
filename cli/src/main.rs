//! The stock `twinlog` program. It holds the example applications, and can operate any cluster.

mod demo;

use std::process::ExitCode;

use twinlog::Program;
use twinlog_examples::{drill, ledger, simulation};

/// It asks for huge pages, without which a large table spends most of its time on address translation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    twinlog::main(
        Program::new(ledger::app()).app(drill::app()).workload(simulation::workload).demo(demo::run),
    )
}
