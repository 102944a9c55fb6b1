//! Valkey with a replica, both syncing every write. One script call runs a batch.

use anyhow::{Result, ensure};
use redis::{aio::MultiplexedConnection, cmd};

use crate::{
    Options,
    load::{Books, OPENING_BALANCE, Peer, Shape, Transfer},
    site::Site,
};

const SCRIPT: &str = "
    for i = 1, #ARGV, 3 do
        local from, to, amount = ARGV[i], ARGV[i + 1], ARGV[i + 2]
        if tonumber(redis.call('GET', from)) >= tonumber(amount) then
            redis.call('DECRBY', from, amount)
            redis.call('INCRBY', to, amount)
            redis.call('XADD', 'postings', '*', 'from', from, 'to', to, 'amount', amount)
        end
    end";

pub struct Valkey {
    _site: Site,
    client: redis::Client,
    script: String,
    accounts: Vec<u64>,
}

impl Peer for Valkey {
    const NAME: &str = "Valkey";
    const SHAPES: &[Shape] = &[
        Shape { lanes: 2, batch: 1000 },
        Shape { lanes: 4, batch: 250 },
        Shape { lanes: 8, batch: 1000 },
        Shape { lanes: 3, batch: 4000 },
    ];
    type Lane = MultiplexedConnection;

    async fn start(options: &Options, accounts: u64) -> Result<Valkey> {
        let (mut site, port) = (Site::new()?, options.base_port + 6);
        for (port, role) in [(port, String::new()), (port + 1, format!("--replicaof 127.0.0.1 {port}"))] {
            let durability = "--appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0";
            let words = format!(
                "--bind 127.0.0.1 --port {port} --appenddirname {port} {durability} --repl-diskless-sync-delay 0 {role}"
            );
            site.servers.push(
                site.command(&options.peers.join("valkey-server"), &words)?.args(["--save", ""]).spawn()?,
            );
        }
        let client = redis::Client::open(format!("redis://127.0.0.1:{port}"))?;
        let mut lane = site.until(async || Ok(client.get_multiplexed_async_connection().await?)).await?;
        let accounts: Vec<u64> = (1..=accounts).collect();
        let balances: Vec<_> = accounts.iter().map(|account| (account, OPENING_BALANCE)).collect();
        redis::pipe().mset(&balances).cmd("WAITAOF").arg(&[1, 1, 0]).exec_async(&mut lane).await?;
        let script = cmd("SCRIPT").arg("LOAD").arg(SCRIPT).query_async(&mut lane).await?;
        Ok(Valkey { _site: site, client, script, accounts })
    }

    async fn lane(&self) -> Result<MultiplexedConnection> {
        Ok(self.client.get_multiplexed_async_connection().await?)
    }

    async fn submit(&self, lane: &mut MultiplexedConnection, transfers: &[Transfer]) -> Result<()> {
        let mut call = cmd("EVALSHA");
        call.arg(&self.script).arg(0);
        for transfer in transfers {
            call.arg(transfer.from).arg(transfer.to).arg(transfer.amount);
        }
        // A replica says what it has synced only when asked, or once a second. It has not yet synced when
        // WAIT asks, and has when WAITAOF does.
        let mut pipeline = redis::pipe();
        pipeline.add_command(call).ignore().cmd("WAIT").arg(&[1, 0]).ignore().cmd("WAITAOF").arg(&[1, 1, 0]);
        let (copies,): ((u8, u8),) = pipeline.query_async(lane).await?;
        ensure!(copies == (1, 1), "the batch is not on both disks");
        Ok(())
    }

    async fn audit(&self, books: &Books) -> Result<()> {
        let (recorded, balances) = redis::pipe()
            .cmd("XLEN")
            .arg("postings")
            .mget(&self.accounts)
            .query_async(&mut self.lane().await?)
            .await?;
        books.check(recorded, Some(balances))
    }
}
