//! Launches jobs under the real mpirun, through the `tagmq` program, and shows a test what a user
//! would see.
//!
//! What the ranks do is a named case of the `ranks` program, in `src/bin/ranks/`:
//!
//! ```no_run
//! use tagmq_mpi_tests::{Job, Route};
//!
//! let Some(job) = Job::on(Route::Psm2) else { return };
//! let job = job.ranks(3).set("unexpected_limit", "1M");
//! job.run(&["send_modes", "layouts"]).assert_passed_quietly();
//! ```
//!
//! `TAGMQ` names the program; the default is the main package's release build. A test that cannot
//! run here says why and passes, unless `CI` is set.

mod compile;
mod debian;
mod job;
mod machine;
mod outcome;
mod route;
mod running;

pub use compile::{compile, compile_in_conda, compile_preload};
pub use debian::Debian;
pub use job::Job;
pub use machine::{
    has_conda, is_root, may_unshare, ranks_program, require, rig, scratch_folder, succeeds, tagmq,
};
pub use outcome::Outcome;
pub use route::{Route, in_conda};
pub use running::Running;

/// The cases of `rigs/conform` that move gigabytes.
pub const HEAVY: &[&str] = &["flood_stays_bounded", "over_4_gib"];
