//! Compiles the gRPC definitions with protox, so that nobody has to install `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let files = protox::compile(["cluster.proto", "shuffle.proto"], ["protos"])?;
    tonic_prost_build::configure().bytes(".").compile_fds(files)?;
    Ok(())
}
