//! The stock `twinlog` program. It holds the example applications, and can operate any cluster.

mod demo;

use std::process::ExitCode;

use twinlog::Program;
use twinlog_examples::{book, cards, drill, ledger, simulation};

/// It asks for huge pages, without which a large table spends most of its time on address translation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    twinlog::main(
        Program::new(ledger::app())
            .app(drill::app())
            .app(cards::app(cards::pretend_to_score))
            .app(book::app())
            .simulation(|| simulation::ledger::simulation(drill::app()))
            .simulation(|| simulation::ledger::simulation(ledger::app()))
            .simulation(simulation::cards::simulation)
            .simulation(simulation::book::simulation)
            .demo(demo::run),
    )
}
