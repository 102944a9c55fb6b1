//! Compiles the examples' messages.

fn main() -> twinlog_build::Result {
    twinlog_build::compile(&["proto/ledger.proto", "proto/cards.proto", "proto/book.proto"])
}
