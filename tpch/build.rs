//! Lists the files of `queries/`, so that the binary can embed them.

use std::fmt::Write;
use std::path::Path;
use std::{env, error::Error, fs, io};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=queries");
    for workload in ["tpch", "tpcds"] {
        let mut files = fs::read_dir(Path::new("queries").join(workload))?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        files.sort();
        let mut list = String::new();
        for name in files.iter().filter_map(|file| file.to_str()?.strip_suffix(".sql")) {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/queries/{workload}/{name}.sql")"#);
            writeln!(list, "({name:?}, include_str!({path})),")?;
        }
        fs::write(Path::new(&env::var("OUT_DIR")?).join(format!("{workload}.rs")), format!("&[{list}]"))?;
    }
    Ok(())
}
