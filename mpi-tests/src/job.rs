//! Describes a job, and launches it.

use std::env;
use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use crate::machine::{become_root, ranks_program, rig, tagmq};
use crate::outcome::Outcome;
use crate::running::Running;

/// Start from [`Job::on`] or [`Job::local`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    /// Commands around the launcher, outermost first.
    surroundings: Vec<OsString>,
    launcher: Option<Vec<OsString>>,
    options: Vec<OsString>,
    ranks: usize,
    /// Commands around each rank.
    wrappers: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    limit: Duration,
}

impl Job {
    pub(crate) fn new() -> Self {
        let job = Self {
            surroundings: Vec::new(),
            launcher: None,
            options: Vec::new(),
            ranks: 2,
            wrappers: Vec::new(),
            variables: Vec::new(),
            limit: Duration::from_secs(60),
        };
        job.env("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
            .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
            .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    }

    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = ranks;
        self
    }

    /// One of tagmq's settings. A later call for the same one wins.
    pub fn set(self, setting: &str, value: &str) -> Self {
        self.mca(&format!("mtl_tagmq_{setting}"), value)
    }

    /// One of Open MPI's variables.
    pub fn mca(self, variable: &str, value: &str) -> Self {
        self.env(format!("OMPI_MCA_{variable}"), value)
    }

    /// A variable of the user's shell.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Options for mpirun.
    pub fn options(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.options.extend(words.into_iter().map(Into::into));
        self
    }

    /// Runs the launcher under a command, itself inside those given before.
    pub fn inside(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.surroundings.extend(words.into_iter().map(Into::into));
        self
    }

    /// Runs the launcher, and all the commands given so far, under a command.
    pub fn around(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.surroundings
            .splice(..0, words.into_iter().map(Into::into));
        self
    }

    /// Lets the commands that follow make namespaces. Ask [`crate::may_unshare`] first.
    pub fn privileged(self) -> Self {
        self.inside(become_root())
    }

    /// Runs each rank under a command.
    pub fn each_rank_inside(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.wrappers.extend(words.into_iter().map(Into::into));
        self
    }

    /// Runs a line of shell before each rank, which finds its number in `$RANK`.
    pub fn before_each_rank(self, line: &str) -> Self {
        let script = format!("set -e; RANK=$OMPI_COMM_WORLD_RANK; {line}; exec \"$@\"");
        self.each_rank_inside(["sh", "-c", &script, "sh"])
    }

    /// Gives the job an empty /dev/shm of `size`. Ask [`crate::may_unshare`] first.
    pub fn private_dev_shm(self, size: &str) -> Self {
        let script = format!("mount -t tmpfs -o size={size} tmpfs /dev/shm && exec \"$@\"");
        self.privileged()
            .inside(["unshare", "--mount", "sh", "-c", &script, "sh"])
    }

    /// Replaces `tagmq run`.
    pub fn launcher(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.launcher = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Seconds before the job is killed and the test fails; 60 by default.
    pub fn limit(mut self, seconds: u64) -> Self {
        self.limit = Duration::from_secs(seconds);
        self
    }

    /// Runs cases of the `ranks` program, in turn, in one job.
    pub fn run(&self, cases: &[&str]) -> Outcome {
        self.start(cases).finish()
    }

    /// Like [`Job::run`], but returns at once.
    pub fn start(&self, cases: &[&str]) -> Running {
        self.start_program(ranks_program(), cases)
    }

    /// Launches any MPI program.
    pub fn start_program(&self, program: impl Into<OsString>, arguments: &[&str]) -> Running {
        let mut words = self.launch_words();
        words.push(program.into());
        words.extend(arguments.iter().map(Into::into));
        self.start_command(words)
    }

    /// Asserts that `rigs/conform` passes. Only a case with a job of its own can be `left_out`.
    #[track_caller]
    pub fn assert_conforms(&self, left_out: &[&str]) {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/conform_grouped.c");
        let job = self.clone().env("SOURCE", source);
        job.env("SKIP", left_out.join(" ")).run_conform();
    }

    /// The same for one case.
    #[track_caller]
    pub fn assert_conforms_in(&self, case: &str) {
        self.clone().env("CASES", case).run_conform();
    }

    #[track_caller]
    fn run_conform(self) {
        let job = self.env("LIMIT", "120").limit(300);
        let words = [vec![rig("conform").into()], job.launch_words()].concat();
        let outcome = job.start_command(words).finish();
        outcome.assert_succeeded().assert_says(&[", 0 failed"]);
    }

    /// Runs a command where the launcher would have run.
    pub fn start_command(&self, words: impl IntoIterator<Item: Into<OsString>>) -> Running {
        let mut command = Command::new("env");
        command.args(&self.surroundings);
        command.args(words.into_iter().map(Into::into));
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"OMPI_MCA_mtl_tagmq_") {
                command.env_remove(name);
            }
        }
        command.envs(self.variables.iter().cloned());
        Running::start(command, self.limit)
    }

    fn launch_words(&self) -> Vec<OsString> {
        let tagmq_run = || vec![tagmq().into(), "run".into()];
        let mut words = self.launcher.clone().unwrap_or_else(tagmq_run);
        words.extend_from_slice(&self.options);
        words.extend(["-n".into(), self.ranks.to_string().into()]);
        words.extend_from_slice(&self.wrappers);
        words
    }
}
