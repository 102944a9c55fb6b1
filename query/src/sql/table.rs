//! The log as SQLite's virtual tables.
#![expect(unsafe_code, reason = "rusqlite's traits for virtual tables are unsafe to implement")]

use std::{
    borrow::Cow,
    cell::RefCell,
    ffi::{CStr, CString, c_int},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rusqlite::{
    Connection, ffi,
    vtab::{Context, Filters, IndexInfo, Module, VTab, VTabConnection, VTabCursor},
};
use twinlog_proto::Catalog;

use super::{
    Shared,
    narrowing::{Narrowing, plan},
    rows::{Row, Table, gather},
};
use crate::{Result, index::Wanted, txn::Txn, walk::Walk};

pub(super) fn declare(connection: &Connection, shared: &Arc<Shared>) -> rusqlite::Result<()> {
    const MODULE: Module<LogTable> = Module::eponymous_only_module();
    Table::ALL
        .into_iter()
        .try_for_each(|table| connection.create_module(table.name(), &MODULE, Some((table, shared.clone()))))
}

#[repr(C)]
struct LogTable {
    base: ffi::sqlite3_vtab,
    table: Table,
    shared: Arc<Shared>,
}

// SAFETY: only SQLite follows the pointers in `base`, on the thread that has the connection.
unsafe impl Send for LogTable {}

// SAFETY: it is `repr(C)`, and begins with SQLite's own part.
unsafe impl VTab for LogTable {
    type Aux = (Table, Arc<Shared>);
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        _: &mut VTabConnection,
        aux: Option<&Self::Aux>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> rusqlite::Result<(Cow<'static, CStr>, LogTable)> {
        let (table, shared) = aux.cloned().expect("each module is made with its table");
        Ok((
            CString::new(table.declaration())?.into(),
            LogTable { base: ffi::sqlite3_vtab::default(), table, shared },
        ))
    }

    fn best_index(&self, info: &mut IndexInfo) -> rusqlite::Result<bool> {
        plan(self.table, info).map(|()| true)
    }

    fn open(&self) -> rusqlite::Result<Cursor<'_>> {
        Ok(Cursor {
            base: ffi::sqlite3_vtab_cursor::default(),
            of: self,
            own_tables: Catalog::initial().tables.len() as u32,
            walk: Walk::new(&self.shared.history).map_err(|denial| self.shared.fail(denial))?,
            narrowing: None,
            txn: Txn::default(),
            rows: Vec::new(),
            place: 0,
            json: RefCell::default(),
        })
    }
}

/// A scan. It holds one transaction's rows at a time.
#[repr(C)]
struct Cursor<'a> {
    base: ffi::sqlite3_vtab_cursor,
    of: &'a LogTable,
    own_tables: u32,
    walk: Walk,
    narrowing: Option<Narrowing>,
    txn: Txn,
    rows: Vec<Row>,
    place: usize,
    json: RefCell<Vec<u8>>,
}

impl Cursor<'_> {
    fn start(&mut self, plan: &[u8], values: &Filters) -> Result<()> {
        let Shared { history, has_met_retention, .. } = &*self.of.shared;
        // A join starts a scan for each row, and each may take as long as thousands of SQLite's own steps.
        (history.check)()?;
        let narrowing = Narrowing::new(history, plan, values.iter())?;
        let Narrowing { txns, source, seqs } = &narrowing;
        has_met_retention.fetch_or(!txns.is_empty() && *txns.start() < history.first, Relaxed);
        let source = source.as_deref().filter(|_| txns.start() != txns.end());
        self.walk.seek(
            history.spans(
                txns.clone(),
                &source.map_or(Wanted::All, |source| Wanted::Inputs(source, seqs.clone())),
            ),
        );
        self.narrowing = Some(narrowing);
        self.refill()
    }

    fn refill(&mut self) -> Result<()> {
        self.rows.clear();
        self.place = 0;
        while self.rows.is_empty()
            && let Some((txn, narrowing)) = self.walk.next().zip(self.narrowing.as_ref())
        {
            self.txn = txn?;
            gather(
                self.of.table,
                &self.txn,
                self.own_tables,
                |input| narrowing.allows(input),
                &mut self.rows,
            )?;
        }
        Ok(())
    }
}

// SAFETY: it is `repr(C)`, and begins with SQLite's own part.
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(&mut self, _: c_int, plan: Option<&CStr>, values: &Filters) -> rusqlite::Result<()> {
        self.start(plan.unwrap_or_default().to_bytes(), values).map_err(|denial| self.of.shared.fail(denial))
    }

    fn next(&mut self) -> rusqlite::Result<()> {
        self.place += 1;
        if self.place < self.rows.len() {
            Ok(())
        } else {
            self.refill().map_err(|denial| self.of.shared.fail(denial))
        }
    }

    fn eof(&self) -> bool {
        self.rows.is_empty()
    }

    fn column(&self, cell: &mut Context, column: c_int) -> rusqlite::Result<()> {
        let LogTable { table, shared, .. } = self.of;
        let codec = shared.history.codec(self.txn.number).map_err(|denial| shared.fail(denial))?;
        let name = table.columns()[column as usize];
        self.rows[self.place].column(*table, name, &self.txn, codec, &mut self.json.borrow_mut(), cell)
    }

    /// SQLite tells rows apart by it when it joins the results of an OR, so it is the same in every scan.
    fn rowid(&self) -> rusqlite::Result<i64> {
        Ok((self.txn.number << 27 | self.rows[self.place].number) as i64)
    }
}
