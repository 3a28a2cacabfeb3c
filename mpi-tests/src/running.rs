//! Watches a launched job, and makes sure that nothing of it outlives the test.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::rc::{Rc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::machine::{ranks_program, scratch_folder};
use crate::outcome::Outcome;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A launched job. Dropping it kills all its processes.
#[must_use]
pub struct Running {
    launcher: Child,
    description: String,
    folder: TempDir,
    started: Instant,
    limit: Duration,
    _turn: Rc<File>,
}

impl Running {
    pub(crate) fn start(mut command: Command, limit: Duration) -> Self {
        let turn = take_turn();
        let description = format!("{command:?}");
        let folder = scratch_folder();
        let capture = |name| File::create(folder.path().join(name)).expect("a new folder is empty");
        command.stdin(Stdio::null());
        command.stdout(capture("stdout")).stderr(capture("stderr"));
        // Open MPI's own files go with the folder, even after a job is killed.
        command.current_dir(&folder).env("TMPDIR", folder.path());
        let backing = "OMPI_MCA_btl_vader_backing_directory";
        if command.get_envs().all(|(name, _)| name != backing) {
            command.env(backing, folder.path());
        }
        // SAFETY: both calls are safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // Ranks leave mpirun's process group, but not its session.
                libc::setsid();
                // The session does not see the terminal's Ctrl-C.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
                Ok(())
            })
        };
        Self {
            launcher: command.spawn().expect("env is installed"),
            description,
            folder,
            started: Instant::now(),
            limit,
            _turn: turn,
        }
    }

    /// The job's working directory.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Waits until the job has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> Outcome {
        let has_text = |outcome: &Outcome| outcome.output().contains(text);
        let outcome = self.watch(has_text);
        assert!(has_text(&outcome), "expected {text:?}\n{outcome}");
        outcome
    }

    /// Waits until the job ends.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.watch(|_| false)
    }

    #[track_caller]
    fn watch(&mut self, is_enough: impl Fn(&Outcome) -> bool) -> Outcome {
        loop {
            let outcome = self.so_far();
            if outcome.status.is_some() || is_enough(&outcome) {
                return outcome;
            }
            assert!(outcome.elapsed < self.limit, "out of time\n{outcome}");
            sleep(POLL_INTERVAL.max(outcome.elapsed / 100));
        }
    }

    fn so_far(&mut self) -> Outcome {
        let status = self.launcher.try_wait().expect("the launcher is our child");
        let captured = |name| {
            let bytes = fs::read(self.folder().join(name)).expect("it was made at the start");
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Outcome {
            command: self.description.clone(),
            status,
            stdout: captured("stdout"),
            stderr: captured("stderr"),
            elapsed: self.started.elapsed(),
        }
    }

    /// Kills every process of the job, mpirun too, so that none can clean up after another.
    pub fn kill(&mut self) {
        let processes = self.processes();
        for signal in [libc::SIGSTOP, libc::SIGKILL] {
            for &process in &processes {
                // SAFETY: kill touches no memory, and these processes are this job's.
                unsafe { libc::kill(process, signal) };
            }
        }
        self.launcher.wait().expect("the launcher is our child");
    }

    fn processes(&self) -> Vec<libc::pid_t> {
        let session = self.launcher.id() as libc::pid_t;
        let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        // SAFETY: getsid touches no memory.
        all.filter(|&process| unsafe { libc::getsid(process) } == session)
            .collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Ranks spin, so tests take turns, across threads and processes. One test may run several jobs.
fn take_turn() -> Rc<File> {
    thread_local! {
        static HELD: RefCell<Weak<File>> = const { RefCell::new(Weak::new()) };
    }
    HELD.with_borrow(Weak::upgrade).unwrap_or_else(|| {
        let file = Rc::new(File::open(ranks_program()).expect("Cargo has built `ranks`"));
        // SAFETY: the descriptor is open.
        assert_eq!(unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) }, 0);
        HELD.set(Rc::downgrade(&file));
        file
    })
}
