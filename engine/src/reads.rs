//! Reading rows, tables and the whole state. It needs no batch, and a backup does it too.

use twinlog_proto::{Denial, DenialKind, Op, Piece, StateRequest, Transaction, packed::Packed};

use crate::{Caller, Engine, error::clip};

impl Engine {
    pub(crate) fn read(&mut self, caller: Caller, request: &StateRequest) -> Result<Piece, Denial> {
        // Decoding the catalog would take longer than all the rest of reading a row.
        let table = match &self.desk {
            Some(desk) => desk.schema.catalog.table_id(&request.table),
            None => self.catalog().table_id(&request.table),
        };
        let table = table.ok_or_else(|| {
            DenialKind::NotFound.because(format!("there is no table {}", clip(&request.table)))
        })?;
        let Some(key) = &request.key else {
            if self.scans.len() >= self.settings.limits.scans_max {
                return Err(DenialKind::Unavailable.because("too many tables are being read at once"));
            }
            return self.scan(caller, Some(table));
        };
        let mut puts = Vec::new();
        self.state.store.get(table, key).inspect(|value| Op::Put { table, key, value }.pack(&mut puts));
        Ok(Piece { txn: self.txn, rows: Some(Transaction { totals: None, ops: puts.into() }), last: true })
    }

    pub(crate) fn scan(&mut self, caller: Caller, table: Option<u32>) -> Result<Piece, Denial> {
        self.state.store.start_scan(caller, table);
        self.scans.insert(caller, (self.txn, self.state.totals.clone()));
        self.next_piece(caller)
    }

    pub(crate) fn next_piece(&mut self, caller: Caller) -> Result<Piece, Denial> {
        let (txn, totals) =
            self.scans.get(&caller).cloned().ok_or(DenialKind::Unavailable.because("the scan has ended"))?;
        let (puts, last) = self.state.store.continue_scan(caller, self.settings.limits.piece_bytes);
        if last {
            self.end_scan(caller);
        }
        Ok(Piece { txn, rows: Some(Transaction { totals: last.then_some(totals), ops: puts.into() }), last })
    }

    pub(crate) fn end_scan(&mut self, caller: Caller) {
        self.scans.remove(&caller);
        self.state.store.end_scan(caller);
    }
}
