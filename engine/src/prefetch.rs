//! Fetching the rows of the next few inputs into the processor's cache, before they run.
//!
//! With a large table, a handler that runs alone spends most of its time waiting for memory.

use twinlog_proto::packed::{Input, Packed};

use crate::{attempt::InputKind, batch::Batch, identity};

/// Inputs are looked at so many at a time.
pub(crate) const PREFETCH_INPUTS: u64 = 32;

impl Batch<'_> {
    /// Prefetches for the first of these packed inputs, which are of these kinds.
    pub(crate) fn prefetch(&self, (source, seq): (&str, u64), inputs: &[u8], kinds: &[InputKind]) {
        let (store, schema) = (&self.state.store, &self.desk.schema);
        if !store.is_large() {
            return;
        }
        let (mut spots, mut buffer) = (Vec::with_capacity(2 * PREFETCH_INPUTS as usize), Vec::new());
        let mut locate = |table, key: &[u8]| spots.push(store.locate(schema.table(table), key));
        let locate_all = || {
            for input in Input::all(inputs).flatten().take(PREFETCH_INPUTS as usize) {
                let route = kinds[input.type_id as usize].route;
                route.inspect(|route| route.keys(input.payload, &mut buffer, &mut locate));
            }
            Ok(())
        };
        // It is only a hint, so a panic in it fails no input, and after two crashes it is left out.
        self.guard.run(identity(source, seq, "", 0), locate_all).ok();
        store.prefetch(spots);
    }
}
