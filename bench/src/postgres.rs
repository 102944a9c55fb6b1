//! PostgreSQL with a synchronous standby. One function call runs a batch, with an outbox row for each transfer.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    process::Command,
};

use anyhow::{Result, ensure};
use rustix::process::{Signal, geteuid};
use tokio_postgres::{Client, NoTls, Statement};

use crate::{
    Options,
    load::{Books, OPENING_BALANCE, Peer, Shape, Transfer},
    site::Site,
};

/// It refuses to run as root, so root runs it as this user.
const NOBODY: u32 = 65_534;

const SCHEMA: &str = "
    CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint NOT NULL) WITH (fillfactor = 20);
    CREATE TABLE postings (id bigint PRIMARY KEY, payer bigint, payee bigint, amount bigint);
    CREATE FUNCTION transfer(ids bigint[], payers bigint[], payees bigint[], amounts bigint[]) RETURNS void AS $$
    DECLARE covered boolean;
    BEGIN
        -- Set by set if every payer covers all its debits. Row by row otherwise, or if that is faster.
        IF cardinality(ids) >= 16 THEN
            BEGIN
                INSERT INTO postings SELECT unnest(ids), unnest(payers), unnest(payees), unnest(amounts);
                -- Concurrent batches would deadlock on the accounts that they share.
                PERFORM pg_advisory_xact_lock(0);
                WITH moves AS (
                    SELECT unnest(payers) AS id, unnest(amounts) AS debit, 0 AS credit
                    UNION ALL SELECT unnest(payees), 0, unnest(amounts)
                ), sums AS (
                    SELECT id, sum(debit) AS debit, sum(credit) AS credit FROM moves GROUP BY id
                ), updated AS (
                    UPDATE accounts SET balance = balance - debit + credit FROM sums
                    WHERE accounts.id = sums.id AND balance >= debit RETURNING 1
                ) SELECT (SELECT count(*) FROM updated) = (SELECT count(*) FROM sums) INTO covered;
                IF covered THEN RETURN; END IF;
                RAISE 'not covered';
            EXCEPTION WHEN raise_exception THEN NULL;
            END;
        END IF;
        PERFORM pg_advisory_xact_lock(0);
        FOR i IN 1 .. cardinality(ids) LOOP
            UPDATE accounts SET balance = balance - amounts[i] WHERE id = payers[i] AND balance >= amounts[i];
            IF FOUND THEN
                UPDATE accounts SET balance = balance + amounts[i] WHERE id = payees[i];
                INSERT INTO postings VALUES (ids[i], payers[i], payees[i], amounts[i]);
            END IF;
        END LOOP;
    END $$ LANGUAGE plpgsql";

pub struct Postgres {
    _site: Site,
    port: u16,
}

async fn connect(port: u16) -> Result<Client> {
    let (client, connection) =
        tokio_postgres::connect(&format!("host=127.0.0.1 port={port} user=postgres"), NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

impl Peer for Postgres {
    const NAME: &str = "PostgreSQL";
    const SHAPES: &[Shape] = &[
        Shape { lanes: 1, batch: 4000 },
        Shape { lanes: 1, batch: 64_000 },
        Shape { lanes: 2, batch: 16_000 },
        Shape { lanes: 2, batch: 64_000 },
    ];
    type Lane = (Client, Statement);

    async fn start(options: &Options, accounts: u64) -> Result<Postgres> {
        let (mut site, port, user) =
            (Site::new()?, options.base_port + 8, geteuid().is_root().then_some(NOBODY));
        site.ending = Signal::QUIT;
        chown(&site.folder, user, user)?;
        let command = |site: &Site, program: &str, words: &str| -> Result<Command> {
            let mut command = site.command(&options.peers.join(program), words)?;
            user.inspect(|user| _ = command.uid(*user).gid(*user));
            Ok(command)
        };
        site.run(command(&site, "initdb", "-D primary -U postgres -A trust")?)?;
        let settings = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nshared_buffers = 1GB\nmax_wal_size = 8GB\n\
            work_mem = 64MB\njit = off\nplan_cache_mode = force_generic_plan\n\
            fsync = on\nsynchronous_commit = on\nsynchronous_standby_names = '*'\n";
        fs::write(site.folder.path().join("primary/postgresql.auto.conf"), settings)?;
        site.servers.push(command(&site, "postgres", &format!("-D primary -p {port}"))?.spawn()?);
        let client = site.until(async || connect(port).await).await?;
        site.run(command(
            &site,
            "pg_basebackup",
            &format!("-D standby -R -c fast -h 127.0.0.1 -p {port} -U postgres"),
        )?)?;
        site.servers.push(command(&site, "postgres", &format!("-D standby -p {}", port + 1))?.spawn()?);

        let funding =
            format!("INSERT INTO accounts SELECT generate_series(1, {accounts}), {OPENING_BALANCE}");
        client.batch_execute(&format!("{SCHEMA}; {funding}; ANALYZE accounts")).await?;
        let standby: String =
            client.query_one("SELECT sync_state FROM pg_stat_replication", &[]).await?.get(0);
        ensure!(standby == "sync", "the standby is {standby}");
        Ok(Postgres { _site: site, port })
    }

    async fn lane(&self) -> Result<(Client, Statement)> {
        let client = connect(self.port).await?;
        let statement = client.prepare("SELECT transfer($1, $2, $3, $4)").await?;
        Ok((client, statement))
    }

    async fn submit(
        &self,
        (client, statement): &mut (Client, Statement),
        transfers: &[Transfer],
    ) -> Result<()> {
        let column = |field: fn(&Transfer) -> i64| transfers.iter().map(field).collect::<Vec<_>>();
        let (ids, amounts) = (column(|transfer| transfer.id as i64), column(|transfer| transfer.amount));
        let (payers, payees) =
            (column(|transfer| transfer.from as i64), column(|transfer| transfer.to as i64));
        client.execute(&*statement, &[&ids, &payers, &payees, &amounts]).await?;
        Ok(())
    }

    async fn audit(&self, books: &Books) -> Result<()> {
        let query = "SELECT (SELECT count(*) FROM postings), array_agg(balance ORDER BY id) FROM accounts";
        let row = connect(self.port).await?.query_one(query, &[]).await?;
        books.check(row.get::<_, i64>(0) as u64, Some(row.get(1)))
    }
}
