//! Where things are on this machine, and what it allows.

use std::env;
use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// The program under test.
pub fn tagmq() -> PathBuf {
    let program = env::var_os("TAGMQ").map_or_else(release_build, PathBuf::from);
    // Cargo runs tests in this package's folder, while users name paths from the repository's.
    let program = repository().join(program);
    assert!(
        program.is_file(),
        "{} does not exist; run `cargo build --release` in the repository, or set TAGMQ",
        program.display()
    );
    program
}

fn release_build() -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    Path::new(&target).join("release/tagmq")
}

/// The MPI program that holds the cases.
pub fn ranks_program() -> PathBuf {
    let beside_deps = || {
        let test = env::current_exe().expect("a test knows its own path");
        test.with_file_name("../ranks")
    };
    let program = env::var_os("CARGO_BIN_EXE_ranks").map_or_else(beside_deps, PathBuf::from);
    path::absolute(program).expect("the working directory exists")
}

/// A file of `rigs/`.
pub fn rig(name: &str) -> PathBuf {
    repository().join("rigs").join(name)
}

pub(crate) fn repository() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().expect("this package is in the repository")
}

/// A folder that both test hosts see, with a path short enough for Open MPI's sockets.
pub fn scratch_folder() -> TempDir {
    TempDir::with_prefix_in("tagmq-test-", "/tmp").expect("/tmp is writable")
}

/// Returns `present`. If it is false, says that the test is skipped, or fails it when `CI` is set.
#[must_use]
pub fn require(present: bool, need: &str) -> bool {
    if !present {
        assert!(env::var_os("CI").is_none(), "this test needs {need}");
        say_skipped(need);
    }
    present
}

pub(crate) fn say_skipped(need: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // Not eprintln, whose output the test runner hides.
    let _ = writeln!(std::io::stderr(), "skipped {test}: it needs {need}");
}

/// Whether `rigs/in-conda` has this Open MPI; see [`require`].
#[must_use]
pub fn has_conda(name: &str) -> bool {
    let is_installed = succeeds([&*rig("in-conda").to_string_lossy(), name, "true"]);
    require(is_installed, &format!("`rigs/install-peers {name}`"))
}

pub fn is_root() -> bool {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Whether jobs can be given namespaces; see [`require`] and [`crate::Job::privileged`].
#[must_use]
pub fn may_unshare() -> bool {
    let attempt = "unshare --net --mount --pid --fork --mount-proc mount -t sysfs sysfs /sys";
    let words = become_root().iter().copied().chain(attempt.split(' '));
    require(succeeds(words), "root, or unprivileged user namespaces")
}

/// The words that give an ordinary user root's rights over new namespaces.
pub(crate) fn become_root() -> &'static [&'static str] {
    match is_root() {
        true => &[],
        false => &["unshare", "--user", "--map-root-user"],
    }
}

/// Asks the compiler and not tagmq, so that a fault in tagmq cannot turn into a skipped test.
pub(crate) fn has_headers(transport: &str) -> bool {
    let header = repository().join(format!("bindings/{transport}.h"));
    succeeds(["cc", "-E", &header.to_string_lossy()])
}

pub fn succeeds<'a>(words: impl IntoIterator<Item = &'a str>) -> bool {
    let output = Command::new("env").args(words).output();
    output.is_ok_and(|output| output.status.success())
}
