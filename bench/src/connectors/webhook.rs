//! A receiver that answers at once, and gets one request at a time.

use std::time::Instant;

use anyhow::{Result, bail};
use axum::{Router, body::Bytes, routing::post};
use tokio::sync::oneshot;

use super::{Broker, ID, TYPE};
use crate::Options;

pub struct Receiver {
    url: String,
    _end: oneshot::Sender<()>,
}

impl Broker for Receiver {
    const NAME: &str = "webhook";
    const MESSAGES: u64 = 50_000;
    const HAS_SOURCE: bool = false;

    async fn start(_: &Options) -> Result<Receiver> {
        let (listener, (end, ended)) = (std::net::TcpListener::bind("127.0.0.1:0")?, oneshot::channel());
        let (url, runtime) = (
            format!("http://{}", listener.local_addr()?),
            tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        );
        listener.set_nonblocking(true)?;
        let serve = async {
            let routes = Router::new().route("/", post(async |_: Bytes| ()));
            axum::serve(tokio::net::TcpListener::from_std(listener)?, routes)
                .with_graceful_shutdown(async { drop(ended.await) })
                .await
        };
        std::thread::spawn(move || runtime.block_on(serve));
        Ok(Receiver { url, _end: end })
    }

    async fn create(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn publish(&self, _: &str, bodies: &[Vec<u8>]) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().build()?;
        for (number, body) in bodies.iter().enumerate() {
            let request =
                client.post(&self.url).header("webhook-id", format!("{ID}{number}")).header(TYPE.0, TYPE.1);
            request.body(body.clone()).send().await?.error_for_status()?;
        }
        Ok(())
    }

    async fn consume(&self, _: &str) -> Result<Instant> {
        bail!("a webhook is only a sink")
    }

    fn keys(&self, _: &str) -> [String; 2] {
        [(); 2].map(|()| format!("type = \"webhook\"\nurl = {:?}", self.url))
    }
}
