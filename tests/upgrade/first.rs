//! Version 1: the stock ledger, with the manual's own connector.

use std::{convert::Infallible, fs::File, future::ready, io::Write, process::ExitCode};

use twinlog::{
    Error, Program, Result,
    connectors::{Kinds, Link, Outlet, Sink, async_trait},
};

#[derive(serde::Deserialize)]
struct Append {}

#[async_trait(?Send)]
impl Sink for Append {
    async fn write(&self, link: &Link, outlet: &mut Outlet) -> Result<Infallible> {
        let mut file = File::options().create(true).append(true).open(link.urls()[0].path())?;
        outlet
            .pump(1, async |outgoing| {
                file.write_all(&outgoing.line()?)?;
                Ok(ready(file.sync_data().map_err(Error::from)))
            })
            .await
    }
}

fn main() -> ExitCode {
    let kinds = Kinds::default().sink::<Append>("append", &["file"]);
    twinlog::main(Program::new(twinlog_examples::ledger::app()).connectors(kinds))
}
