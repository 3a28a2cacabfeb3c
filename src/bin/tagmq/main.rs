//! The command line.

mod bench;
mod flags;
mod forwarding;
mod info;
mod launch;
mod linkage;
mod manual;
mod openmpi;
mod options;
mod parameters;
mod plugin;
mod selection;
mod slurm;
mod why;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tagmq::internals::transport::Fault;

use crate::parameters::Parameters;
use crate::plugin::OtherHosts;
use crate::selection::Selection;

/// Runs unchanged MPI programs on tagmq, a point-to-point layer for Open MPI.
#[derive(Parser)]
#[command(name = "tagmq", version, after_help = manual::EXAMPLES)]
enum Action {
    /// Run a job: mpirun, with tagmq forced on every host
    #[command(args = flags::for_help())]
    Run {
        /// What you would give mpirun, such as: -n 2 ./program
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        mpirun_arguments: Vec<OsString>,
    },
    /// Run a job under Slurm: srun, with tagmq forced on every task and PMIx chosen
    #[command(args = flags::for_help())]
    Srun {
        /// What you would give srun, such as: -N 2 -n 8 ./program
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        srun_arguments: Vec<OsString>,
    },
    /// Ask a running job what it is waiting for
    Why {
        /// The process id of the job's launcher, or of any of its ranks; needed only where you
        /// have several jobs on this host
        pid: Option<u32>,
        /// Print one JSON object, with an entry for each rank
        #[arg(long)]
        json: bool,
    },
    /// Watch a running job for a while, and say where its time goes
    Report {
        /// The process id of the job's launcher, or of any of its ranks; needed only where you
        /// have several jobs on this host
        pid: Option<u32>,
        /// For how long to watch
        #[arg(long, value_name = "N", default_value = "10", value_parser = why::parse_length)]
        seconds: std::time::Duration,
        /// Also write the whole report: a page, or JSON if the name ends in .json
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Print the shell variables that put plain mpirun, srun or a singleton on tagmq
    Env,
    /// Show the Open MPI in use, whether mpirun uses tagmq, the transports and the changed settings
    Info {
        /// List and explain every setting
        #[arg(long)]
        all: bool,
    },
    /// Check the data between two ranks, and time them beside Open MPI's default layer
    Bench {
        /// Options for mpirun, such as: --map-by node
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        mpirun_options: Vec<OsString>,
    },
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// One rank of `bench`
    #[command(hide = true)]
    BenchRank {
        libmpi: PathBuf,
        #[arg(long)]
        check: bool,
    },
    /// Write the plugin to standard output, for `make install`
    #[command(hide = true)]
    PrintPlugin,
    /// Write the manual page to standard output, for `make install`
    #[command(hide = true)]
    PrintManual,
    /// Have Open MPI's library read its parameter files
    #[command(hide = true)]
    ReadParameters { libopen_pal: PathBuf },
    /// Prepare another host of a job
    #[command(hide = true)]
    Unpack { folder: PathBuf },
}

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
        Action::Run { .. } => {
            slurm::check_not_a_task("run")?;
            let error = launch::mpirun(as_typed())?.exec();
            return Err(openmpi::cannot_start("mpirun", &error));
        }
        Action::Srun { .. } => {
            slurm::check_not_a_task("srun")?;
            let error = slurm::srun(&as_typed())?.exec();
            return Err(openmpi::cannot_start("srun", &error));
        }
        Action::Env => {
            let (open_mpi, parameters) = Parameters::survey(&[]);
            let open_mpi = open_mpi.ok();
            let mut selection =
                Selection::new(open_mpi.as_ref(), parameters, OtherHosts::Unchecked)?;
            if let Some(open_mpi) = &open_mpi {
                selection.forward(open_mpi, Vec::new())?;
            }
            for (name, value) in selection.environment() {
                println!("export {name}={}", plugin::quote(&value));
            }
        }
        Action::Why { pid, json } => why::print(pid, json)?,
        Action::Report {
            pid,
            seconds,
            output,
        } => why::report(pid, seconds, output.as_deref())?,
        Action::Info { all } => info::print(all)?,
        Action::Bench { mpirun_options } => {
            slurm::check_not_a_task("bench")?;
            bench::compare(&mpirun_options)?;
        }
        Action::Completions { shell } => manual::print_completions(&Action::command(), shell),
        Action::BenchRank { libmpi, check } => bench::rank(&libmpi, check)?,
        Action::PrintPlugin => {
            let mut output = io::stdout();
            let written = output.write_all(plugin::CONTENT);
            written
                .and_then(|()| output.flush())
                .map_err(cannot_write)?;
        }
        Action::PrintManual => manual::print_page(Action::command()).map_err(cannot_write)?,
        Action::ReadParameters { libopen_pal } => parameters::print(&libopen_pal)?,
        Action::Unpack { folder } => plugin::replicate(&folder)?,
    }
    Ok(())
}

/// The words after the command. Our flags may stand among the launcher's, which clap cannot read.
fn as_typed() -> Vec<OsString> {
    let mut words = env::args_os().skip(2).peekable();
    words.next_if(|word| word == "--");
    words.collect()
}

fn cannot_write(error: io::Error) -> Fault {
    let cause = format!("cannot write the output: {error}");
    Fault::new(cause, "make room for it, or choose another place")
}
