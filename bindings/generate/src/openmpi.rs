//! The stored layouts of Open MPI, each from the headers of a Debian release.

use std::env;
use std::path::PathBuf;

use crate::releases::{STORED, Stored};
use crate::{Outcome, headers};

/// Those that are made when none is named. Debian unstable moves, so its are not among them.
pub fn names() -> Vec<String> {
    let stable = STORED.iter().filter(|row| row.headers != "sid");
    let mut names = Vec::from_iter(stable.map(name));
    names.dedup();
    names
}

fn name(row: &Stored) -> String {
    format!("openmpi-{}", row.series())
}

pub fn builder(wanted: &str) -> Outcome<bindgen::Builder> {
    let row = STORED.iter().find(|row| name(row) == wanted);
    let (root, remedy) = match row.ok_or("there are no bindings of this name")?.headers {
        "debian12" => ("/".into(), "install Debian 12's libopenmpi-dev".into()),
        other => (
            system(other)?,
            format!("run `DEBIAN={other} rigs/in-debian13 true`"),
        ),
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
