//! What a running node takes anew from `twinlog.toml`: members, addresses and credentials.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{sync::watch, time::timeout};
use twinlog_client::{Access, Client};
use twinlog_node::Call;
use twinlog_proto::{Denial, DenialKind, Member, MemberId};

use crate::{Config, NODES_CREDENTIAL, NodeConfig, http::Cache, hub::Handle};

/// How long a request that has been sent on to the primary waits for its outcome.
const ANSWER_PATIENCE: Duration = Duration::from_secs(3);
/// An operator's action waits so long for its note to commit. Without a primary, the note follows once there is one.
const NOTE_PATIENCE: Duration = Duration::from_secs(1);
const LATE_NOTE_PATIENCE: Duration = Duration::from_secs(3600);

/// The settings as they were last read.
pub(crate) struct Setup {
    pub config: Config,
    pub members: Vec<Member>,
    /// This node's place among the nodes, in the file and in `client`.
    pub place: usize,
    pub access: Access,
    pub cache: Cache,
    client: OnceLock<twinlog_client::Result<Client>>,
}

impl Setup {
    pub fn new(config: Config, name: &str) -> anyhow::Result<Setup> {
        let (place, _) = config.node(name).map_err(anyhow::Error::msg)?;
        let access = config.access(NODES_CREDENTIAL, None)?;
        let is_known =
            |token: &String| config.credential(token).is_some_and(|known| known.name == NODES_CREDENTIAL);
        anyhow::ensure!(
            access.token.as_ref().is_none_or(is_known),
            "{NODES_CREDENTIAL}.token is not the one that twinlog.toml has"
        );
        Ok(Setup {
            members: config.members(),
            config,
            place,
            access,
            cache: Cache::default(),
            client: OnceLock::new(),
        })
    }

    pub fn me(&self) -> &NodeConfig {
        &self.config.nodes[self.place]
    }

    pub fn member(&self, id: MemberId) -> Option<&str> {
        Some(&self.members.get(usize::try_from(id).ok()?.checked_sub(1)?)?.name)
    }

    pub fn id_of(&self, name: &str) -> Option<MemberId> {
        (1..).zip(&self.members).find(|(_, member)| member.name == name).map(|(id, _)| id)
    }

    /// This node's client of its own cluster.
    pub fn client(&self) -> twinlog_client::Result<&Client> {
        let connect = || Ok(self.config.client(&self.access)?.with_timeout(ANSWER_PATIENCE));
        self.client.get_or_init(connect).as_ref().map_err(Clone::clone)
    }

    /// Puts an operator's action into the cluster's log, and into this node's own.
    pub async fn note(&self, text: String) {
        tracing::info!("{}", text.replace(char::is_control, " "));
        if let Ok(client) = self.client().map(|client| client.clone().with_timeout(LATE_NOTE_PATIENCE)) {
            timeout(NOTE_PATIENCE, tokio::spawn(async move { client.note(text).await })).await.ok();
        }
    }
}

/// The present [`Setup`].
#[derive(Clone)]
pub(crate) struct Current(watch::Sender<Arc<Setup>>);

impl Current {
    pub fn new(setup: Setup) -> Current {
        Current(watch::Sender::new(Arc::new(setup)))
    }

    pub fn get(&self) -> Arc<Setup> {
        self.0.borrow().clone()
    }

    /// Waits until the setup is one of which `check` holds.
    pub async fn until(&self, check: impl Fn(&Setup) -> bool) {
        self.0.subscribe().wait_for(|setup| check(setup)).await.ok();
    }

    pub async fn until_a_credential_goes(&self) {
        let mut changes = self.0.subscribe();
        let mut before = changes.borrow_and_update().clone();
        while changes.changed().await.is_ok() {
            let now = changes.borrow_and_update().clone();
            if before.config.credentials.iter().any(|old| !now.config.credentials.contains(old)) {
                return;
            }
            before = now;
        }
    }

    /// Reads the file again. With a `digest`, it must be the one that an operator has.
    pub async fn reload(&self, node: &Handle, digest: Option<u64>, check_only: bool) -> Result<(), Denial> {
        let (old, invalid) = (self.get(), |why: String| DenialKind::Invalid.because(why));
        let (me, read) = (old.me(), || Setup::new(Config::load(&old.config.folder)?, &old.me().name));
        let new = read().map_err(|error| invalid(format!("{}: {error:#}", me.name)))?;
        let fixed = |setup: &Setup| (setup.me().listen, setup.me().peer, setup.config.is_secure());
        if digest.is_some_and(|digest| digest != new.config.digest()) {
            return Err(invalid(format!(
                "{} has other nodes or credentials in its twinlog.toml; copy this one there",
                me.name
            )));
        } else if fixed(&new) != fixed(&old) {
            return Err(invalid(format!(
                "{} must be restarted to listen elsewhere, or to turn TLS on or off",
                me.name
            )));
        }
        node.line().call(Call::Regroup { members: new.members.clone(), check_only }).await?;
        if !check_only {
            self.0.send_replace(Arc::new(new));
            tracing::info!("took the members, addresses and credentials of twinlog.toml");
        }
        Ok(())
    }
}
