//! Debian's other releases, in `rigs/in-debian13`, for their Open MPIs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::machine::{is_root, repository, require, rig, say_skipped, tagmq};
use crate::{Job, Route};

/// A system that has a copy of the program under test, and some programs built with its `mpicc`.
pub struct Debian {
    name: &'static str,
    folder: PathBuf,
}

impl Debian {
    /// Debian 13 is a large download, so only CI makes it unasked.
    pub fn stable(build: &str) -> Option<Self> {
        let is_possible = is_root() && (exists("debian13") || env::var_os("CI").is_some());
        require(is_possible, "root, and one run of `rigs/in-debian13 true`")
            .then(|| Self::build("debian13", build))
    }

    /// It changes every day, so CI may skip it too.
    pub fn unstable(build: &str) -> Option<Self> {
        let is_possible = is_root() && exists("sid");
        if !is_possible {
            say_skipped("root, and one run of `DEBIAN=sid rigs/in-debian13 true`");
        }
        is_possible.then(|| Self::build("sid", build))
    }

    /// `build` is a script, run in the folder for its programs, with `$C` for that of the sources.
    fn build(name: &'static str, build: &str) -> Self {
        let folder = repository().join("target").join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::copy(tagmq(), folder.join("tagmq")).unwrap();
        let debian = Self { name, folder };
        let script = format!("set -e; cd target/{name}; C=../../mpi-tests/c; {build}");
        let mut command = Command::new("env");
        command.args(debian.entrance()).args(["sh", "-c", &script]);
        let output = command.output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{complaint}");
        debian
    }

    pub fn job(&self, route: Route) -> Option<Job> {
        let launcher = [self.file("tagmq").into(), OsString::from("run")];
        Some(Job::on(route)?.around(self.entrance()).launcher(launcher))
    }

    /// One that both systems see.
    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.join(name)
    }

    /// The rig shares only the folder that it starts in, so the job's own is out of sight.
    fn entrance(&self) -> Vec<OsString> {
        let hidden = ["TMPDIR", "OMPI_MCA_btl_vader_backing_directory"];
        let mut words = vec![OsString::from("env")];
        words.extend(hidden.map(|name| format!("--unset={name}").into()));
        words.extend(["--chdir".into(), repository().into()]);
        words.extend([
            format!("DEBIAN={}", self.name).into(),
            rig("in-debian13").into(),
        ]);
        words
    }
}

fn exists(name: &str) -> bool {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    cache.is_some_and(|cache| cache.join("tagmq").join(name).join(".packages").exists())
}
