//! A user with a new home and a clean environment.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use tempfile::TempDir;

pub const TAGMQ: &str = env!("CARGO_BIN_EXE_tagmq");
pub const PLUGIN: &str = "mca_mtl_tagmq.so";
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub struct User {
    home: TempDir,
}

impl User {
    pub fn new() -> Self {
        // Both test hosts see /tmp. The space tries all the quoting.
        let home = TempDir::with_prefix_in("tagmq home.", "/tmp").unwrap();
        Self { home }
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Runs a shell script at home, with `tagmq` on the path.
    pub fn sh(&self, script: &str) -> Outcome {
        self.sh_inside::<&str>(&[], script)
    }

    /// The same, as the arguments of a command such as a rig.
    pub fn sh_inside<S: AsRef<OsStr>>(&self, wrapper: &[S], script: &str) -> Outcome {
        let programs = Path::new(TAGMQ).parent().unwrap().display();
        let path = format!("{programs}:{}", env::var("PATH").unwrap());
        let interfaces = [
            "FI_NET_IFACE",
            "FI_TCP_IFACE",
            "FI_UDP_IFACE",
            "UCX_NET_DEVICES",
        ];
        let mut command = Command::new("timeout");
        command
            .args(["-k", "3", "100"])
            .args(wrapper)
            .args(["sh", "-ec", script]);
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", self.home());
        command.envs(env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        command.envs(interfaces.map(|name| (name, "lo")));
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1");
        command.env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        // mpirun 4.1 races with other jobs to make and remove its folder in TMPDIR.
        let scratch = TempDir::with_prefix_in("tagmq-", "/tmp").unwrap();
        command.env("TMPDIR", scratch.path());
        let output = command
            .current_dir(self.home())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Writes an executable file under the home.
    pub fn write(&self, name: &str, content: &str) {
        let file = self.home().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, content).unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
    }

    /// Unpacks the plugin, and returns its folder.
    pub fn plugin_folder(&self) -> PathBuf {
        folder_in(&self.sh("tagmq env").passed())
    }
}

/// The plugin's folder, from the output of `tagmq env`.
pub fn folder_in(exports: &str) -> PathBuf {
    let mut entries = exports.split([':', '\'', '=', '\n']);
    entries
        .find(|entry| entry.starts_with('/'))
        .expect(exports)
        .into()
}

#[derive(Debug)]
#[must_use]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Returns the standard output.
    #[track_caller]
    pub fn passed(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    /// The lines of the standard output, in an order that does not depend on the ranks' speed.
    #[track_caller]
    pub fn sorted_lines(self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.passed().lines().map(String::from));
        lines.sort();
        lines
    }

    /// Nothing ran, and one line from tagmq has all of `parts`.
    #[track_caller]
    pub fn refused(self, parts: &[&str]) {
        let timed_out = [Some(124), Some(137), None].contains(&self.status);
        assert!(self.status != Some(0) && !timed_out, "{self:#?}");
        assert_eq!(self.stdout, "", "{self:#?}");
        let explains =
            |line: &str| line.starts_with("tagmq: ") && parts.iter().all(|it| line.contains(it));
        assert!(
            self.stderr.lines().any(explains),
            "no {parts:?} in {self:#?}"
        );
    }
}

/// Whether the `mpirun` in `PATH` is of Open MPI 5 or later.
pub fn is_after_4() -> bool {
    let version = User::new().sh("mpirun --version").passed();
    !version.contains(") 4.")
}

/// Whether tests may mount and make hosts. If not, says so, or fails when `CI` is set.
pub fn may_unshare() -> bool {
    let attempt = "unshare --net --mount --pid --fork --mount-proc ip link set lo up";
    let output = Command::new("sh").args(["-c", attempt]).output();
    let is_allowed = output.is_ok_and(|output| output.status.success());
    if !is_allowed {
        assert!(
            env::var_os("CI").is_none(),
            "this test needs root and iproute2"
        );
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        // The test runner would hide eprintln.
        let _ = writeln!(io::stderr(), "skipped {test}: it needs root and iproute2");
    }
    is_allowed
}
