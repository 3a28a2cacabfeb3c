//! The command line.

mod bench;
mod choices;
mod info;
mod launch;
mod mca;
mod mpirun;
mod plugin;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tagmq::internals::transport::Fault;

use crate::launch::Launch;

/// Runs unchanged MPI programs on tagmq, a point-to-point layer for Open MPI.
#[derive(Parser)]
#[command(name = "tagmq", version, after_help = EXAMPLES)]
enum Action {
    /// Run a job: mpirun, with tagmq forced on every host
    Run {
        /// What you would give mpirun, such as: -n 2 ./program
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        mpirun_arguments: Vec<OsString>,
    },
    /// Print the shell variables that put plain mpirun, srun or a singleton on tagmq
    Env,
    /// Show the Open MPI that tagmq was built for, the usable transports and the settings
    Info,
    /// Measure latency, bandwidth and matching beside Open MPI's default layer
    Bench {
        /// Options for mpirun, such as: --map-by node
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        mpirun_options: Vec<OsString>,
    },
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// One rank of `bench`
    #[command(hide = true)]
    BenchRank,
    /// Write the plugin to standard output, for `make install`
    #[command(hide = true)]
    PrintPlugin,
    /// Prepare another host of a job
    #[command(hide = true)]
    Unpack { folder: PathBuf },
}

const EXAMPLES: &str = "\
Examples:
  tagmq run -n 4 ./program
  tagmq run --mca mtl_tagmq_transports shm,ucx --hostfile hosts ./program
  eval \"$(tagmq env)\" && srun ./program";

fn main() -> ExitCode {
    // SAFETY: no handler is installed. `tagmq info | head` should end quietly, not panic.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    match perform(Action::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(fault) => {
            // One write, so that the messages of several hosts do not interleave.
            let line = format!("tagmq: {fault}\n");
            eprint!("{line}");
            ExitCode::FAILURE
        }
    }
}

fn perform(action: Action) -> Result<(), Fault> {
    match action {
        Action::Run { mpirun_arguments } => {
            let error = Launch::new(mpirun_arguments)?.into_mpirun()?.exec();
            return Err(mpirun::cannot_start(&error));
        }
        Action::Env => print!("{}", Launch::new(Vec::new())?.exports()),
        Action::Info => info::print()?,
        Action::Bench { mpirun_options } => bench::compare(&mpirun_options)?,
        Action::Completions { shell } => print_completions(shell),
        Action::BenchRank => bench::rank()?,
        Action::PrintPlugin => plugin::print()?,
        Action::Unpack { folder } => plugin::replicate(&folder)?,
    }
    Ok(())
}

fn print_completions(shell: Shell) {
    // The generator would offer hidden subcommands too.
    let all = Action::command();
    let public = all.get_subcommands().filter(|action| !action.is_hide_set());
    let mut command = clap::Command::new("tagmq")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(public.cloned());
    clap_complete::generate(shell, &mut command, "tagmq", &mut io::stdout());
}
