//! Names this build, so that a coordinator can refuse workers whose plans or hashes might differ from its own.

use std::error::Error;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let mut digest = crc32fast::Hasher::new();
    for source in ["Cargo.lock", "executor/src", "operators/src", "proto/protos", "shuffle/src", "storage/src"] {
        println!("cargo::rerun-if-changed={source}");
        for entry in walkdir::WalkDir::new(source).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() {
                digest.update(&fs::read(entry.path())?);
            }
        }
    }
    let (version, processor) = (env::var("CARGO_PKG_VERSION")?, env::var("CARGO_CFG_TARGET_ARCH")?);
    println!("cargo::rustc-env=COLLET_BUILD={version}-{processor}-{:08x}", digest.finalize());
    Ok(())
}
