//! The command line.

mod plugin;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Parser;
use tagmq::internals::transport::Fault;

/// Runs unchanged MPI programs on tagmq, a point-to-point layer for Open MPI.
#[derive(Parser)]
#[command(version)]
enum Action {
    /// Run a job: mpirun, with tagmq forced on every host
    Run {
        /// Passed to mpirun
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Print the variables that put plain mpirun, srun or a singleton on tagmq
    Env,
    #[command(hide = true)]
    Unpack { folder: PathBuf },
}

fn main() -> ExitCode {
    match perform(Action::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(fault) => {
            eprintln!("tagmq: {fault}");
            ExitCode::FAILURE
        }
    }
}

fn perform(action: Action) -> Result<(), Fault> {
    match action {
        Action::Run { arguments } => {
            let error = Command::new("mpirun")
                .args(arguments)
                .envs(choices()?)
                .exec();
            Err(Fault::new(
                format!("cannot start mpirun: {error}"),
                "install Open MPI, or add its folder to PATH",
            ))
        }
        Action::Env => {
            for (name, value) in choices()? {
                println!("export {name}='{value}'");
            }
            Ok(())
        }
        Action::Unpack { folder } => plugin::replicate(&folder),
    }
}

fn choices() -> Result<Vec<(&'static str, String)>, Fault> {
    let path = format!("{}:SYS_DEFAULT:USER_DEFAULT", plugin::folder()?.display());
    let mut choices = vec![
        ("OMPI_MCA_mca_base_component_path", path),
        ("OMPI_MCA_pml", "cm".into()),
        ("OMPI_MCA_mtl", "tagmq".into()),
    ];
    if !cfg!(ompi5) && std::env::var_os("OMPI_MCA_osc").is_none() {
        choices.push(("OMPI_MCA_osc", "^ucx".into()));
    }
    Ok(choices)
}
