//! The nested build of the plugin, which the program embeds.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::Outcome;
use crate::openmpi::PLUGIN_BUILD;

pub fn build(out: &Path) -> Outcome {
    for input in ["src", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let profile = env::var("PROFILE")?;
    let folder = out.join("plugin");
    let output = Command::new(env::var("CARGO")?)
        .args(["rustc", "--lib", "--crate-type=cdylib", "--locked"])
        .args(["--no-default-features", "--features=mtl"])
        .args(["--target", &target])
        .args((profile == "release").then_some("--release"))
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
