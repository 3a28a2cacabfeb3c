//! Generates the bindings for Open MPI, and builds the plugin that the program carries.

#[path = "build/openmpi.rs"]
mod openmpi;
#[path = "build/plugin.rs"]
mod plugin;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Outcome {
    println!("cargo::rerun-if-changed=bindings");
    println!("cargo::rustc-check-cfg=cfg(plugin, ompi5)");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var_os("CARGO_FEATURE_MTL").is_some() {
        openmpi::generate(&out)?;
    }
    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        plugin::build(&out)?;
    }
    Ok(())
}
