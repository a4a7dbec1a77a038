//! Compiles the gRPC definitions with protox, so that nobody has to install `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let files = protox::compile(["cluster.proto", "shuffle.proto"], ["protos"])?;
    let mut builder = tonic_prost_build::configure().bytes(".");
    // The coordinator stores these, in its journal and its history.
    for message in [".collet.ColumnRange", ".collet.Cost", ".collet.HotKey", ".collet.Stripe", ".collet.Work"] {
        builder = builder.type_attribute(message, "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]");
    }
    builder.compile_fds(files)?;
    Ok(())
}
