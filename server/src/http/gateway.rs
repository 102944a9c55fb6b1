//! The HTTP API's way to the primary.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use tokio::{
    sync::{Mutex, RwLock, RwLockReadGuard},
    time::timeout,
};
use twinlog_client::{Codec, DenialKind, Error, Producer, Stop, Stopped};
use twinlog_proto::system::{HTTP_SOURCES, STOPS};

use super::Problem;
use crate::setup::Setup;

/// How long a request waits for a primary before it is turned away untouched.
const PRIMARY_PATIENCE: Duration = Duration::from_secs(1);

/// What requests share.
#[derive(Default)]
pub(crate) struct Cache {
    /// With the term of the leader that it came from. Another leader may run another build.
    codec: Mutex<Option<(u64, Arc<Codec>)>>,
    /// One anonymous source for all of a credential's requests to this node, so that they are batched together.
    producers: Mutex<HashMap<String, Producer>>,
    /// Each input that is under way holds this for reading.
    sending: RwLock<()>,
}

impl Cache {
    pub(super) async fn begin_sending(&self) -> RwLockReadGuard<'_, ()> {
        self.sending.read().await
    }

    pub async fn until_idle(&self) {
        drop(self.sending.write().await);
    }
}

impl Setup {
    /// The codec, once there is a leader.
    pub(super) async fn codec(&self) -> Result<Arc<Codec>, Problem> {
        let client = self.client()?;
        patiently(async {
            let (mut cached, term) =
                (self.cache.codec.lock().await, client.leadership().map(|leader| leader.term));
            match cached.as_ref().filter(|(known, _)| Some(*known) == term) {
                Some((_, codec)) => Ok(codec.clone()),
                None => Ok(cached.insert((term.unwrap_or(0), Arc::new(client.codec().await?))).1.clone()),
            }
        })
        .await
    }

    /// A credential's producer, once there is a leader that takes inputs.
    pub(super) async fn producer(&self, credential: Option<&str>) -> Result<Producer, Problem> {
        let (client, name) =
            (self.client()?, credential.map_or(HTTP_SOURCES.into(), |name| format!("{HTTP_SOURCES}.{name}")));
        patiently(async {
            client.until_accepting().await;
            let mut cached = self.cache.producers.lock().await;
            match cached.get(&name).filter(|producer| !producer.has_failed()) {
                Some(producer) => Ok(producer.clone()),
                None if client.get::<Stop>(STOPS.name, &Stopped::source_of(HTTP_SOURCES)).await?.is_some() => {
                    let why = "a failure has stopped all HTTP inputs, until `resume --source http`; nothing was done";
                    Err(DenialKind::Unavailable.because(why).into())
                }
                None => {
                    let producer = client.producer(&name).await?;
                    Ok(cached.entry(name).insert_entry(producer).get().clone())
                }
            }
        })
        .await
    }
}

async fn patiently<T>(step: impl Future<Output = Result<T, Error>>) -> Result<T, Problem> {
    let no_primary =
        |_| Problem(StatusCode::SERVICE_UNAVAILABLE, "no primary takes requests; nothing was done".into());
    Ok(timeout(PRIMARY_PATIENCE, step).await.map_err(no_primary)??)
}
