//! The stored layouts of Open MPI: Debian 12's for 4.1, Debian 13's for 5.0, and Debian
//! unstable's for 6.0.

use std::env;
use std::path::PathBuf;

use crate::{Outcome, headers};

/// Those that are made when none is named. Debian unstable moves, so 6.0 is not among them.
pub const NAMES: [&str; 2] = ["openmpi-4.1", "openmpi-5.0"];

pub fn builder(name: &str) -> Outcome<bindgen::Builder> {
    let (root, remedy) = match name {
        "openmpi-4.1" => ("/".into(), "install Debian 12's libopenmpi-dev"),
        "openmpi-5.0" => (system("debian13")?, "run `rigs/in-debian13 true`"),
        "openmpi-6.0" => (system("sid")?, "run `DEBIAN=sid rigs/in-debian13 true`"),
        _ => return Err("there are no bindings of this name".into()),
    };
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    let folders = ["openmpi/include", "pmix2/include"].map(|folder| libraries.join(folder));
    if !headers::has_internal_headers(&folders[0]) {
        return Err(format!("{} has no headers; {remedy}", folders[0].display()).into());
    }
    Ok(headers::builder(&folders).clang_arg(format!("--sysroot={}", root.display())))
}

/// Where `rigs/in-debian13` keeps a system.
fn system(name: &str) -> Outcome<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.ok_or("HOME is not set")?.join("tagmq").join(name))
}
