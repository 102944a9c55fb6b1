//! `init`

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use twinlog_engine::Action;
use twinlog_server::Config;

use crate::{Program, program::bad_use};

#[derive(clap::Args)]
pub(super) struct Init {
    /// The folder to write to
    dir: PathBuf,
    /// The application to run [default: this program's first]
    #[arg(long)]
    app: Option<String>,
    /// What to do when an input fails: rollback-and-stop, quarantine-and-stop, log-and-continue, dead-letter,
    /// stop-partition or stop-source
    #[arg(long, value_name = "ACTION", default_value_t)]
    on_failure: Action,
    /// The first of the loopback ports to use
    #[arg(long, value_name = "N", default_value_t = 7400, value_parser = clap::value_parser!(u16).range(1..=65526))]
    base_port: u16,
    /// Leave the witness out of a pair, so that a dead node needs an operator
    #[arg(long)]
    no_witness: bool,
    /// How many nodes hold data. Only a pair has a witness
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=3))]
    data_nodes: u8,
}

impl Init {
    pub fn run(self, folder: &Path, program: Program) -> anyhow::Result<()> {
        let app = self.app.clone().unwrap_or_else(|| program.apps[0].name().into());
        program.into_app(&app)?;
        let folder = folder.join(&self.dir);
        let path = folder.join(Config::FILE);
        if path.exists() {
            return Err(bad_use(format!("{} exists already", path.display())));
        }
        let write = || {
            fs::create_dir_all(&folder)
                .and_then(|()| File::create_new(&path)?.write_all(self.text(&app).as_bytes()))
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}; start the nodes with `up` in that folder", path.display());
        Ok(())
    }

    fn text(&self, app: &str) -> String {
        let mut text = format!(
            "app = {app:?}

# What happens when a handler returns an error or panics. The attempt is always undone and recorded.
#   rollback-and-stop    The engine stops, and the backup takes over and tries the input. If it fails there
#                        too, all inputs wait until you run `resume`. Nothing is lost or passed over.
#   quarantine-and-stop  The input is set aside, the engine stops, and the backup goes on without it. Until
#                        you run `resume`, a second bad input halts the cluster.
#   log-and-continue     The input is answered as skipped, and later ones go on without its effect.
#   dead-letter          The same, but the input is kept, for `quarantine redrive`.
#   stop-partition       The input and all later ones of its partition are parked until `resume --partition`.
#   stop-source          Nothing more is taken from the input's sender until `resume --source`.
# [[failure_rule]] tables at the end of this file choose by the error, and can retry first.
on_failure = \"{}\"

# While one data node is down, answers come from one disk. With min_copies = 2 they wait instead.
min_copies = 1
",
            self.on_failure
        );
        let witness = (self.data_nodes == 2 && !self.no_witness).then_some("witness");
        let names = ["a", "b", "c"].into_iter().take(self.data_nodes.into()).chain(witness);
        for (name, port) in names.zip((self.base_port..).step_by(2)) {
            let (listen, peer) = (format!("127.0.0.1:{port}"), format!("127.0.0.1:{}", port + 1));
            text += &format!(
                "\n[[node]]\nname = {name:?}\nlisten = {listen:?}\npeer = {peer:?}\ndata = \"data/{name}\"\n"
            );
            if Some(name) == witness {
                text += "witness = true # It only votes, and holds no messages.\n";
            }
        }
        text
    }
}
