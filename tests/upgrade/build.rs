fn main() -> twinlog_build::Result {
    twinlog_build::compile(&["ledger.proto"])
}
