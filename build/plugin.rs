//! The nested build of the plugin, which the program embeds.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::Outcome;

/// Set for the nested build, whose result Open MPI loads.
pub const IS_NESTED: &str = "TAGMQ_PLUGIN_BUILD";

/// Names one folder for all nested builds, so that `cargo build`, `test` and `clippy` do not
/// each compile the plugin's dependencies again. It has no effect on the result.
const SHARED_FOLDER: &str = "TAGMQ_PLUGIN_TARGET_DIR";

pub fn build(out: &Path) -> Outcome {
    for input in ["src", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let is_release = env::var("PROFILE")? == "release";
    let folder = env::var_os(SHARED_FOLDER).map_or_else(|| out.join("plugin"), Into::into);
    let output = Command::new(env::var("CARGO")?)
        .args(["rustc", "--lib", "--crate-type=cdylib", "--locked"])
        .args(["--no-default-features", "--features=mtl"])
        .args(["--target", &target])
        .args(is_release.then_some("--profile=plugin"))
        // A vector load of fields just stored one by one stalls until they reach the cache, and
        // so behind any store to shared memory.
        .args(["--", "-Cno-vectorize-slp"])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env(IS_NESTED, "1")
        .env_remove("CARGO_FEATURE_CLI")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()?;
    if !output.status.success() {
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            println!("cargo::warning={line}");
        }
        return Err("The plugin did not build. Its errors are in the warnings above.".into());
    }
    let profile = if is_release { "plugin" } else { "debug" };
    let built = folder.join(target).join(profile).join("libtagmq.so");
    let content = fs::read(built)?;
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(&content);
    println!("cargo::rustc-env=TAGMQ_PLUGIN_DIGEST={digest:016x}");
    fs::write(out.join("mca_mtl_tagmq.so"), content)?;
    Ok(())
}

/// Sets up the nested build's link. The plugin names no library of Open MPI's.
pub fn link() {
    println!("cargo::rustc-cfg=plugin");
    // A symbol of Open MPI's that is used without being looked up fails here, not in a job.
    println!("cargo::rustc-link-arg=-Wl,-z,defs");
    // Thread-local destructors outlive Open MPI's dlclose.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
}
