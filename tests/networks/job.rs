//! Runs a test as several processes, since some libraries allow one endpoint in each.
//!
//! The test starts its own program again for each rank, with only itself selected.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use tagmq::internals::transport::Kind;

use crate::rank::Rank;

#[path = "../common/libraries.rs"]
mod libraries;

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

const RANK: &str = "TAGMQ_TEST_RANK";
const BOARD: &str = "TAGMQ_TEST_BOARD";

/// One network, and how to run it on this host alone.
#[derive(Clone, Copy)]
pub struct Fabric {
    pub kind: Kind,
    pub settings: &'static [(&'static str, &'static str)],
    pub environment: &'static [(&'static str, &'static str)],
    /// A command that each rank runs under, from the package's root.
    pub rig: &'static [&'static str],
    pub has_bulk: bool,
    pub detects_death: bool,
}

/// Passes if every rank succeeds in silence, or posts `killed` and dies.
pub fn run(fabric: Fabric, size: usize, scenario: fn(Rank)) {
    if let Ok(index) = env::var(RANK) {
        return scenario(Rank::open(fabric, index.parse().unwrap(), size));
    }
    if !libraries::is_installed(fabric.kind.name()) {
        let why = format!("the library for {} is not installed", fabric.kind);
        assert!(env::var_os("CI").is_none(), "{why}");
        return skip(&why);
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |index| start(fabric, index, folder.path());
    let ranks: Vec<Child> = (0..size).map(start).collect();
    let mut failures = String::new();
    for (index, status) in wait_for(ranks).into_iter().enumerate() {
        let printed = fs::read_to_string(folder.path().join(format!("stderr-{index}"))).unwrap();
        // Under a rig, the shell reports the signal as a status, and may remark on it.
        let was_killed = matches!(status.code(), None | Some(137));
        let is_victim = was_killed && index > 0 && folder.path().join("killed").exists();
        if !(is_victim || status.success() && printed.is_empty()) {
            failures += &format!("rank {index}, {status}:\n{printed}\n");
        }
    }
    assert!(failures.is_empty(), "{failures}");
    match fs::read_to_string(folder.path().join("skipped")) {
        Ok(reason) => skip(&reason),
        Err(_) => assert!(folder.path().join("address-0").exists(), "no rank ran"),
    }
}

pub fn skip(reason: &str) {
    if env::var_os(RANK).is_some() {
        return Board::of_this_job().post("skipped", reason.as_bytes());
    }
    // Unlike `eprintln!`, this is not captured.
    let _ = writeln!(io::stderr(), "skipped {}: {reason}", test_name());
}

/// Where ranks leave notes for each other, without using the network.
#[derive(Hash)]
pub struct Board(PathBuf);

impl Board {
    pub fn of_this_job() -> Self {
        Self(env::var_os(BOARD).unwrap().into())
    }

    pub fn post(&self, name: &str, bytes: &[u8]) {
        let draft = self.0.join(format!("draft-{}", std::process::id()));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.0.join(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join(name)).ok()
    }

    /// Waits for a note without polling the network.
    pub fn wait(&self, name: &str) -> Vec<u8> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(bytes) = self.read(name) {
                return bytes;
            }
            assert!(Instant::now() < deadline, "nobody posted {name}");
            thread::sleep(Duration::from_millis(2));
        }
    }
}

fn start(fabric: Fabric, index: usize, board: &Path) -> Child {
    Command::new("env")
        .args(fabric.rig)
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test_name(), "--nocapture"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .envs(fabric.environment.iter().copied())
        .env(RANK, index.to_string())
        .env(BOARD, board)
        .stdout(Stdio::null())
        .stderr(fs::File::create(board.join(format!("stderr-{index}"))).unwrap())
        .spawn()
        .unwrap()
}

fn wait_for(mut ranks: Vec<Child>) -> Vec<std::process::ExitStatus> {
    let mut deadline = Instant::now() + 2 * PATIENCE;
    while Instant::now() < deadline {
        let statuses = Vec::from_iter(ranks.iter_mut().flat_map(|rank| rank.try_wait().unwrap()));
        if statuses.len() == ranks.len() {
            return statuses;
        }
        const PANICKED: Option<i32> = Some(101);
        if statuses.iter().any(|status| status.code() == PANICKED) {
            deadline = deadline.min(Instant::now() + Duration::from_secs(1));
        }
        thread::sleep(Duration::from_millis(5));
    }
    let end = |rank: &mut Child| rank.kill().and_then(|()| rank.wait()).unwrap();
    ranks.iter_mut().map(end).collect()
}

fn test_name() -> String {
    thread::current().name().unwrap().into()
}
