//! Compiles twinlog's own `.proto` files.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=twinlog");
    let descriptors = protox::compile(["twinlog/client.proto", "twinlog/peer.proto"], ["."])?;

    let mut bare = descriptors.clone();
    bare.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), bare.encode_to_vec())?;

    let mut config = prost_build::Config::new();
    config.bytes(["."]);
    for ordered in [".twinlog.v1.Position", ".twinlog.v1.InputId"] {
        config.type_attribute(ordered, "#[derive(PartialOrd, Ord)]");
    }
    if env::var_os("CARGO_FEATURE_GRPC").is_some() {
        config.service_generator(tonic_prost_build::configure().build_transport(false).service_generator());
    }
    Ok(config.compile_fds(descriptors)?)
}
