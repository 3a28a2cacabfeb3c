//! Builds the Open MPI plugin that the program carries. It needs no Open MPI to do so.

#[path = "build/plugin.rs"]
mod plugin;
#[allow(dead_code, reason = "the plugin and the program use the rest")]
#[path = "src/openmpi/abi/releases.rs"]
mod releases;
#[path = "build/site.rs"]
mod site;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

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
    println!("cargo::rerun-if-env-changed={}", plugin::IS_NESTED);
    println!("cargo::rustc-check-cfg=cfg(plugin)");
    println!("cargo::rustc-check-cfg=cfg(site, values(none(), \"4\", \"5\", \"6\"))");
    if env::var_os("CARGO_FEATURE_MTL").is_none() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let site = site::find()?;
    if env::var_os(plugin::IS_NESTED).is_some() {
        if let Some(site) = site {
            site.bind(&out)?;
        }
        plugin::link();
    } else if env::var_os("CARGO_FEATURE_CLI").is_some() {
        plugin::build(&out)?;
    }
    Ok(())
}
