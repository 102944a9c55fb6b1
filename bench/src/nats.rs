//! NATS JetStream with three replicas that sync every write. It appends and de-duplicates, and keeps no balances.

use std::fs;

use anyhow::Result;
use async_nats::jetstream::{Context, context::ContextBuilder, message::PublishMessage, stream};
use twinlog::prost::Message;
use twinlog_examples::ledger;

use crate::{
    Options,
    load::{Books, Peer, Shape, Transfer},
    site::Site,
};

const STREAM: &str = "transfers";

pub struct Nats {
    _site: Site,
    context: Context,
}

async fn connect(port: u16) -> Result<Context> {
    Ok(ContextBuilder::new()
        .max_ack_inflight(1 << 16)
        .build(async_nats::connect(format!("127.0.0.1:{port}")).await?))
}

impl Peer for Nats {
    const NAME: &str = "NATS JetStream";
    const SHAPES: &[Shape] =
        &[Shape { lanes: 4, batch: 250 }, Shape { lanes: 4, batch: 1000 }, Shape { lanes: 8, batch: 2000 }];
    type Lane = ();

    async fn start(options: &Options, _: u64) -> Result<Nats> {
        let (mut site, ports) = (Site::new()?, [10, 12, 14].map(|offset| options.base_port + offset));
        let routes = ports.map(|port| format!("\"nats://127.0.0.1:{}\"", port + 1)).join(", ");
        for port in ports {
            let settings = format!(
                "server_name: \"n{port}\"\nlisten: \"127.0.0.1:{port}\"\n\
                 jetstream {{ store_dir: \"n{port}\", sync_interval: always }}\n\
                 cluster {{ name: bench, listen: \"127.0.0.1:{}\", routes: [{routes}] }}",
                port + 1
            );
            fs::write(site.folder.path().join(format!("{port}.conf")), settings)?;
            site.servers
                .push(site.command(&options.peers.join("nats-server"), &format!("-c {port}.conf"))?.spawn()?);
        }
        let config = stream::Config { name: STREAM.into(), num_replicas: 3, ..stream::Config::default() };
        let leader = site.until(async || {
            let stream = connect(ports[0]).await?.get_or_create_stream(config.clone()).await?;
            let leader = stream.cached_info().cluster.clone().and_then(|cluster| cluster.leader);
            Ok(leader.unwrap_or_default().trim_start_matches('n').parse()?)
        });
        // Talking to the stream's leader saves every message a hop.
        let context = connect(leader.await?).await?;
        Ok(Nats { _site: site, context })
    }

    async fn lane(&self) -> Result<()> {
        Ok(())
    }

    async fn submit(&self, (): &mut (), transfers: &[Transfer]) -> Result<()> {
        let mut acknowledgements = Vec::with_capacity(transfers.len());
        for &Transfer { id, from, to, amount } in transfers {
            let payload = ledger::Transfer { from, to, amount, memo: String::new() }.encode_to_vec();
            let message = PublishMessage::build().message_id(id.to_string()).payload(payload.into());
            acknowledgements.push(self.context.send_publish(STREAM, message).await?);
        }
        for acknowledgement in acknowledgements {
            acknowledgement.await?;
        }
        Ok(())
    }

    async fn audit(&self, books: &Books) -> Result<()> {
        books.check(self.context.get_stream(STREAM).await?.cached_info().state.messages, None)
    }
}
