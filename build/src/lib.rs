//! Compiles a twinlog application's `.proto` files. It needs no `protoc`.
//!
//! ```no_run
//! // build.rs
//! fn main() -> twinlog_build::Result {
//!     twinlog_build::compile(&["proto/ledger.proto"])
//! }
//! ```
//!
//! `twinlog::include_messages!()` then declares one module for each Protobuf package. A crate whose messages have
//! `map` fields must depend on `prost` too.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

use heck::ToUpperCamelCase;
use prost::Message;
use prost_build::Module;
use prost_types::DescriptorProto;

/// What a build script returns.
pub type Result = std::result::Result<(), Box<dyn std::error::Error>>;

/// Generates Rust types for the messages in `files`. Imports are looked up in the files' own folders.
pub fn compile(files: &[impl AsRef<Path>]) -> Result {
    let folders: BTreeSet<&Path> = files.iter().filter_map(|file| file.as_ref().parent()).collect();
    for folder in &folders {
        println!("cargo::rerun-if-changed={}", folder.display());
    }
    let mut descriptors = protox::compile(files, &folders)?;
    prost_build::Config::new()
        .prost_path("::twinlog::prost")
        .prost_types_path("::twinlog::prost_types")
        // Equal messages must encode to equal bytes, or a resent input would pass for another one.
        .btree_map(["."])
        .include_file("modules.rs")
        .compile_fds(descriptors.clone())?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut code = fs::read_to_string(out.join("modules.rs"))?;
    code += "static DESCRIPTORS: &[u8] = include_bytes!(\"descriptors.bin\");\n";
    for file in &mut descriptors.file {
        file.source_code_info = None;
        if file.package() != "google.protobuf" {
            describe(file.package(), &file.message_type, &mut code);
        }
    }
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(fs::write(out.join("messages.rs"), code)?)
}

/// Implements `twinlog::Message` for the messages of `scope`, a package or an outer message.
fn describe(scope: &str, messages: &[DescriptorProto], code: &mut String) {
    let module: String =
        Module::from_protobuf_package_name(scope).parts().flat_map(|part| [part, "::"]).collect();
    for message in messages.iter().filter(|message| !message.options.as_ref().is_some_and(|o| o.map_entry()))
    {
        let name =
            if scope.is_empty() { message.name().into() } else { format!("{scope}.{}", message.name()) };
        *code += &format!(
            "impl ::twinlog::Message for {module}{} {{
                const NAME: &'static str = {name:?};
                const DESCRIPTORS: &'static [u8] = DESCRIPTORS;
            }}\n",
            message.name().to_upper_camel_case(),
        );
        describe(&name, &message.nested_type, code);
    }
}
