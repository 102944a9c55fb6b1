//! Fetching the rows of the next few inputs into the processor's cache together, before they run.
//!
//! With a large table, a handler that runs alone spends most of its time waiting for memory.

use twinlog_proto::packed::{Input, Packed};

use crate::{app::Route, batch::Batch, panics, store::PREFETCH_ROWS};

/// Inputs are looked at so many at a time.
pub(crate) const PREFETCH_INPUTS: u64 = PREFETCH_ROWS as u64 / 2;

impl Batch<'_> {
    /// Prefetches for the first of these packed inputs, whose types have these routes.
    pub(crate) fn prefetch(&self, inputs: &[u8], routes: &[(u32, Option<&dyn Route>)]) {
        let (store, schema) = (&self.state.store, &self.desk.schema);
        if !store.is_large() {
            return;
        }
        let (mut spots, mut key) = (Vec::with_capacity(PREFETCH_ROWS), Vec::new());
        let locate_all = || {
            for input in Input::all(inputs).flatten().take(PREFETCH_INPUTS as usize) {
                let mut locate = |table, key: &[u8]| spots.push(store.locate(schema.table(table), key));
                routes[input.type_id as usize]
                    .1
                    .inspect(|route| route.keys(input.payload, &mut key, &mut locate));
            }
            Ok(())
        };
        // It is only a hint, so a panic in it fails no input.
        panics::catch(locate_all).ok();
        store.prefetch(spots);
    }
}
