//! The nested build of the plugin, which the program embeds.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::Outcome;
use crate::openmpi::PLUGIN_BUILD;

/// Names one folder for all nested builds, so that `cargo build`, `test` and `clippy` do not
/// each compile the plugin's dependencies again. It has no effect on the result.
const SHARED_FOLDER: &str = "TAGMQ_PLUGIN_TARGET_DIR";

pub fn build(out: &Path) -> Outcome {
    record_installation();
    for input in ["src", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let profile = env::var("PROFILE")?;
    let folder = env::var_os(SHARED_FOLDER).map_or_else(|| out.join("plugin"), Into::into);
    let output = Command::new(env::var("CARGO")?)
        .args(["rustc", "--lib", "--crate-type=cdylib", "--locked"])
        .args(["--no-default-features", "--features=mtl"])
        .args(["--target", &target])
        .args((profile == "release").then_some("--release"))
        // A vector load of fields just stored one by one stalls until they reach the cache, and
        // so behind any store to shared memory.
        .args(["--", "-Cno-vectorize-slp"])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env(PLUGIN_BUILD, "1")
        .env_remove("CARGO_FEATURE_CLI")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()?;
    if !output.status.success() {
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            println!("cargo::warning={line}");
        }
        return Err("The plugin did not build. Its errors are in the warnings above.".into());
    }
    let built = folder.join(target).join(profile).join("libtagmq.so");
    let content = fs::read(built)?;
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(&content);
    println!("cargo::rustc-env=TAGMQ_PLUGIN_DIGEST={digest:016x}");
    fs::write(out.join("mca_mtl_tagmq.so"), content)?;
    Ok(())
}

/// Tells the program where Open MPI keeps its parameter files and its components.
fn record_installation() {
    let mpicc = env::var_os("MPICC").unwrap_or_default();
    let beside_mpicc = Path::new(&mpicc).with_file_name("ompi_info");
    let mut ompi_info = Command::new(beside_mpicc);
    let output = ompi_info.args(["--parsable", "--path", "all"]).output();
    let text = output.map(|output| output.stdout).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    for (name, usual) in [
        ("sysconfdir", "/etc/openmpi"),
        ("pkglibdir", "/usr/lib/openmpi"),
    ] {
        let label = format!("path:{name}:");
        let folder = text.lines().find_map(|line| line.strip_prefix(&label));
        let (name, folder) = (name.to_uppercase(), folder.unwrap_or(usual));
        println!("cargo::rustc-env=TAGMQ_OMPI_{name}={folder}");
    }
}
