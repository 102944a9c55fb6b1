//! SQL, from SQLite. The log's tables are virtual, and a query can do nothing but read them.

mod narrowing;
mod rows;
mod table;

use std::{
    panic::RefUnwindSafe,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rusqlite::{
    Connection, ErrorCode,
    hooks::{AuthAction, AuthContext, Authorization},
    limits::Limit,
    types::ValueRef,
};
use twinlog_proto::{Denial, DenialKind, Sql};
use twinlog_txlog::{Disk, Folder};

use crate::{History, Out, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const TIMEOUT_MAX: Duration = Duration::from_secs(60 * 60);
/// For all of a process's queries together.
const MEMORY_BYTES_MAX: u64 = 96 << 20;
const VALUE_BYTES_MAX: i32 = 32 << 20;
/// A large sort spills into nameless temporary files. It is ended if the log's disk has less than this left
/// beyond what the node needs.
const SPARE_BYTES_MIN: u64 = 1 << 30;
const SPILL_BYTES_MIN: u64 = 64 << 20;
/// So many of SQLite's steps pass between two looks at the limits.
const STEPS: i32 = 50_000;

// After a panic the query is over, and nothing that it shared is looked at again.
impl RefUnwindSafe for Shared {}

/// What the tables of one query share.
pub(crate) struct Shared {
    history: History,
    /// Whether a scan has begun at the start of a log that does not begin at 1.
    has_met_retention: AtomicBool,
    /// Why a table or a limit has ended the query.
    denial: Mutex<Option<Denial>>,
}

impl Shared {
    fn fail(&self, denial: Denial) -> rusqlite::Error {
        let error = rusqlite::Error::ModuleError(denial.message.clone());
        if let Ok(mut first) = self.denial.lock() {
            first.get_or_insert(denial);
        }
        error
    }

    fn explain(&self, error: rusqlite::Error) -> Denial {
        self.denial.lock().ok().and_then(|mut denial| denial.take()).unwrap_or_else(|| {
            match error.sqlite_error_code() {
                Some(ErrorCode::OutOfMemory | ErrorCode::TooBig) => DenialKind::OverLimit
                    .because(format!("the query needs more than {} MiB of memory", MEMORY_BYTES_MAX >> 20)),
                Some(ErrorCode::AuthorizationForStatementDenied) => {
                    DenialKind::Invalid.because("a query can only SELECT")
                }
                _ => DenialKind::Invalid.because(format!("{error}; the tables are {}", rows::tables())),
            }
        })
    }
}

pub(crate) fn run(history: &History, sql: &Sql, out: &mut Out) -> Result<()> {
    let timeout = if sql.timeout_ms == 0 {
        TIMEOUT
    } else {
        Duration::from_millis(sql.timeout_ms.into()).min(TIMEOUT_MAX)
    };
    let (started, path) = (Instant::now(), history.path.clone());
    let free_bytes = move || Folder::read_only(&path).free_bytes().unwrap_or(u64::MAX);
    let free_bytes_min = history
        .disk_bytes_min
        .saturating_add(SPARE_BYTES_MIN)
        .min(free_bytes().saturating_sub(SPILL_BYTES_MIN));
    let history =
        history.clone().checked_by(move || match () {
            () if started.elapsed() > timeout => Err(DenialKind::OverLimit
                .because(format!("the query was ended after its time limit of {timeout:?}"))),
            () if free_bytes() < free_bytes_min => {
                Err(DenialKind::OverLimit.because("the query was ended, since the disk is filling up"))
            }
            () => Ok(()),
        });
    let shared =
        Arc::new(Shared { history, has_met_retention: AtomicBool::new(false), denial: Mutex::default() });
    let connection = connect(&shared).map_err(|error| shared.explain(error))?;
    select(&connection, &sql.text, &shared, out)?;
    shared
        .history
        .shortfall()
        .filter(|_| shared.has_met_retention.load(Relaxed))
        .map_or(Ok(()), |note| out.note(note))
}

fn connect(shared: &Arc<Shared>) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_in_memory()?;
    table::declare(&connection, shared)?;
    connection.pragma_update(None, "hard_heap_limit", MEMORY_BYTES_MAX as i64)?;
    connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX)?;
    // A virtual table is set up at its first use, in ways that the authorizer would refuse.
    for name in rows::Table::ALL.map(rows::Table::name).into_iter().chain(["json_each", "json_tree"]) {
        connection.prepare(&format!("SELECT * FROM {name}"))?;
    }
    connection.authorizer(Some(|context: AuthContext| match context.action {
        AuthAction::Select | AuthAction::Read { .. } | AuthAction::Recursive => Authorization::Allow,
        AuthAction::Function { function_name } if function_name != "load_extension" => Authorization::Allow,
        _ => Authorization::Deny,
    }))?;
    let shared = shared.clone();
    connection.progress_handler(
        STEPS,
        Some(move || (shared.history.check)().map_err(|denial| shared.fail(denial)).is_err()),
    )?;
    Ok(connection)
}

fn select(connection: &Connection, text: &str, shared: &Shared, out: &mut Out) -> Result<()> {
    let mut statement = connection.prepare(text).map_err(|error| shared.explain(error))?;
    if statement.column_count() == 0 || !statement.readonly() {
        return Err(DenialKind::Invalid.because("a query is one SELECT statement"));
    }
    let mut columns = Vec::<String>::new();
    for name in statement.column_names() {
        let mut names = std::iter::once(name.into()).chain((2..).map(|number| format!("{name}:{number}")));
        columns.extend(names.find(|name| !columns.contains(name)));
    }
    let keys: Vec<_> =
        columns.iter().map(|name| format!("{}:", serde_json::Value::from(name.as_str()))).collect();
    out.columns(columns)?;
    let mut rows = statement.query([]).map_err(|error| shared.explain(error))?;
    while let Some(row) = rows.next().map_err(|error| shared.explain(error))? {
        for (column, key) in keys.iter().enumerate() {
            out.write(|line| {
                line.push(if column == 0 { b'{' } else { b',' });
                line.extend(key.bytes());
                write_value(&mut *line, row.get_ref_unwrap(column))?;
                line.extend(if column + 1 == keys.len() { &b"}\n"[..] } else { b"" });
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn write_value(line: &mut Vec<u8>, value: ValueRef) -> serde_json::Result<()> {
    match value {
        ValueRef::Null => serde_json::to_writer(line, &()),
        ValueRef::Integer(number) => serde_json::to_writer(line, &number),
        ValueRef::Real(number) => serde_json::to_writer(line, &number),
        ValueRef::Text(text) => serde_json::to_writer(line, &String::from_utf8_lossy(text)),
        ValueRef::Blob(bytes) => {
            serde_json::to_writer(line, &String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
        }
    }
}
