//! Version 1: the stock ledger.

fn main() -> std::process::ExitCode {
    twinlog::main(twinlog_examples::ledger::app())
}
