//! As much of `protobuf-build` as the build script of `raft-proto` calls, with no need of `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use protobuf::{Message, descriptor::FileDescriptorSet};

/// Compiles Raft's messages.
#[derive(Default)]
pub struct Builder {
    folder: PathBuf,
}

impl Builder {
    /// A builder with no folder.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Names the folder that holds `eraftpb.proto`.
    pub fn search_dir_for_protos(self, folder: &str) -> Builder {
        Builder { folder: folder.into() }
    }

    /// Does nothing, since all that the file imports is here.
    pub fn includes(self, _: &[String]) -> Builder {
        self
    }

    /// Does nothing, since the compiler has them.
    pub fn include_google_protos(self) -> Builder {
        self
    }

    /// Writes `protos/mod.rs` into `OUT_DIR`.
    pub fn generate(self) {
        self.write().expect("Raft's messages compile");
    }

    fn write(self) -> Result<(), Box<dyn Error>> {
        let (file, out) = ("eraftpb.proto", PathBuf::from(env::var("OUT_DIR")?).join("protos"));
        let mut compiler =
            protox::Compiler::new([self.folder, concat!(env!("CARGO_MANIFEST_DIR"), "/include").into()])?;
        let files = compiler.include_imports(true).open_file(file)?.encode_file_descriptor_set();
        let files = FileDescriptorSet::parse_from_bytes(&files)?;
        fs::create_dir_all(&out)?;
        protobuf_codegen::gen_and_write(files.get_file(), &[file.into()], &out, &Default::default())?;
        Ok(fs::write(out.join("mod.rs"), "pub mod eraftpb;\n")?)
    }
}
