//! `tagmq bench`: runs the same two-rank job on tagmq and on Open MPI's default layer.

mod cases;
mod mpi;

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::{env, thread};

use tagmq::internals::transport::Fault;

use crate::launch;
use crate::openmpi::{self, LIBMPI, OpenMpi};
use crate::options::Options;
use crate::parameters::{self, Parameters};
use cases::{CASES, Unit};

pub use cases::rank;

/// Starts each line of results, since mpirun's options may add output of their own.
const MARK: &str = "seconds per message:";

pub fn compare(options: &[OsString]) -> Result<(), Fault> {
    let open_mpi = OpenMpi::find()?;
    let mut arguments = arguments(options)?;
    arguments.push(open_mpi.library(LIBMPI).into());
    let ours = measure("tagmq", launch::mpirun(&open_mpi, arguments.clone())?)?;
    let theirs = measure("the default layer", default_layer(&open_mpi, &arguments))?;

    let version = &open_mpi.version;
    println!("Two ranks under Open MPI {version}, on tagmq and on the default layer\n");
    println!(
        "{:38}{:>14}{:>14}{:>10}",
        "", "tagmq", "default", "speed-up"
    );
    for ((case, ours), theirs) in CASES.iter().zip(ours).zip(theirs) {
        let [left, right] = [ours, theirs].map(|seconds| match case.unit {
            Unit::Time => format!("{:.0} ns", seconds * 1e9),
            Unit::Bandwidth => format!("{:.0} MB/s", case.size as f64 / seconds / 1e6),
        });
        println!(
            "{:38}{left:>14}{right:>14}{:>9.2}x",
            case.name,
            theirs / ours
        );
    }
    Ok(())
}

fn arguments(options: &[OsString]) -> Result<Vec<OsString>, Fault> {
    let program = env::current_exe().map_err(|error| {
        Fault::new(
            format!("tagmq cannot find its own program: {error}"),
            "mount /proc",
        )
    })?;
    let mut ours = vec!["--allow-run-as-root", "--oversubscribe", "-n", "2"];
    if thread::available_parallelism().is_ok_and(|processors| processors.get() < 2) {
        // Two ranks that spin on one processor would exchange one message per time slice.
        ours.extend(["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]);
    }
    let mut arguments = Vec::from_iter(ours.into_iter().map(OsString::from));
    arguments.extend_from_slice(options);
    arguments.extend([program.into(), "bench-rank".into()]);
    Ok(arguments)
}

/// Plain mpirun, kept off tagmq even where that has been made the default.
fn default_layer(open_mpi: &OpenMpi, arguments: &[OsString]) -> Command {
    let mut command = Command::new(&open_mpi.mpirun);
    command.args(arguments);
    let mut set = |name: &str, value: &str| {
        command.env(format!("{}{name}", parameters::PREFIX), value);
    };
    match Parameters::read(Some(open_mpi), &Options::read(arguments).assignments).value("mtl") {
        None | Some("") => set("mtl", "^tagmq"),
        Some(excluded) if excluded.starts_with('^') => set("mtl", &format!("{excluded},tagmq")),
        Some(named) if parameters::allows(named, "tagmq") => set("pml", "ob1"),
        Some(_) => {}
    }
    command
}

/// Returns the seconds per message of each case.
fn measure(layer: &str, mut job: Command) -> Result<Vec<f64>, Fault> {
    let output = job.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| openmpi::cannot_start("mpirun", &error))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let figure = |line: &str| line.split_once(MARK)?.1.trim().parse().ok();
    let figures = Vec::from_iter(text.lines().filter_map(figure));
    if !output.status.success() || figures.len() != CASES.len() {
        eprint!("{text}");
        return Err(Fault::new(
            format!("the job on {layer} did not finish ({})", output.status),
            "see the messages above, and `tagmq info`",
        ));
    }
    Ok(figures)
}
