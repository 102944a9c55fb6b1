//! Tests that drive the cores directly, without processes or sockets.

mod decoders;
mod engine;
mod examples;
mod handlers;
mod primary;
mod replay;
mod rules;
mod simulator;
mod takeover;
mod versions;

use twinlog::proptest::{collection::vec, prelude::*};

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, failure_persistence: None, ..ProptestConfig::default() })]

    /// Small bytes are mostly valid tags and lengths, and so get furthest.
    #[test]
    fn no_decoder_panics_on_arbitrary_bytes(target: u8, bytes in vec(prop_oneof![0..4u8, 0..60u8, any::<u8>()], 0..120)) {
        decoders::exercise(target, &bytes);
    }
}
