//! What the user would have seen of a job.

use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

/// Every assertion shows all of it when it fails.
#[derive(Clone, Debug)]
#[must_use]
pub struct Outcome {
    pub command: String,
    /// `None` while the job runs.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
}

impl Outcome {
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn assert_succeeded(&self) -> &Self {
        assert!(self.succeeded(), "expected success\n{self}");
        self
    }

    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// Every case of the `ranks` program held, and MPI_Finalize returned.
    #[track_caller]
    pub fn assert_passed(&self) -> &Self {
        self.assert_succeeded().assert_says(&["cases passed"])
    }

    /// The same, with no word from tagmq or anyone else.
    #[track_caller]
    pub fn assert_passed_quietly(&self) -> &Self {
        self.assert_passed();
        // On a busy machine, mpirun 4.1 can lose a race with its own ssh, and says so.
        let is_mpiruns = |line: &&str| line.contains("plm:rsh: Warning: setpgid(");
        let output = self.output();
        let is_quiet = (output.lines().filter(|it| !is_mpiruns(it))).eq(["cases passed"]);
        assert!(is_quiet, "a healthy job prints nothing\n{self}");
        self
    }

    /// The job ended with an error, which was neither a crash nor a failed check of the case.
    #[track_caller]
    pub fn assert_stopped(&self) -> &Self {
        assert!(!self.succeeded(), "expected a failure\n{self}");
        self.assert_never_says("Process received signal")
            .assert_never_says("exited on signal")
            .assert_never_says("panicked")
    }

    /// One line of the output holds all of `parts`.
    #[track_caller]
    pub fn assert_says(&self, parts: &[&str]) -> &Self {
        let is_said = self.lines_with(parts) > 0;
        assert!(is_said, "expected a line with {parts:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn assert_never_says(&self, text: &str) -> &Self {
        let is_said = self.output().contains(text);
        assert!(!is_said, "did not expect {text:?}\n{self}");
        self
    }

    /// How many lines of the output hold all of `parts`.
    pub fn lines_with(&self, parts: &[&str]) -> usize {
        let has_all = |line: &&str| parts.iter().all(|part| line.contains(part));
        self.output().lines().filter(has_all).count()
    }

    /// The number that the job printed as `NAME = NUMBER`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> f64 {
        let parse = |line: &str| line.strip_prefix(name)?.strip_prefix(" = ")?.parse().ok();
        match self.stdout.lines().find_map(parse) {
            Some(figure) => figure,
            None => panic!("expected the figure {name:?}\n{self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "command: {}", self.command)?;
        match self.status {
            Some(status) => writeln!(formatter, "{status}, after {:.1?}", self.elapsed)?,
            None => writeln!(formatter, "still running after {:.1?}", self.elapsed)?,
        }
        writeln!(formatter, "--- standard output\n{}", self.stdout)?;
        writeln!(formatter, "--- standard error\n{}", self.stderr)
    }
}
