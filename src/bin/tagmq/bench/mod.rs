//! `tagmq bench`: a site's acceptance test. It checks the data that tagmq delivers between two
//! ranks, and then times the same job on tagmq and on Open MPI's default layer.

mod cases;
mod check;
mod mpi;
mod rank;
mod table;

use std::ffi::OsString;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use tagmq::internals::transport::Fault;

use crate::launch;
use crate::openmpi::{self, OpenMpi};
use crate::options::Options;
use crate::parameters::{self, Parameters};
use cases::CASES;
use table::{Claim, Spread};

pub use rank::run as rank;

/// Figures differ more between jobs than within one, since each has its own memory and cores.
const JOBS_EACH: usize = 4;
/// Seconds after which mpirun ends a job, unless the user has told it otherwise.
const TIME_LIMIT: &str = "600";
/// The exit status for wrong data from tagmq. Any other failure has the usual one.
const WRONG_DATA: i32 = 3;
/// In the line that `verbose` 1 logs for each peer.
const ROUTE: &str = "reached by ";

/// What a job has printed.
struct Printed {
    stdout: String,
    /// Empty unless it was kept from the user.
    stderr: String,
}

pub fn compare(options: &[OsString]) -> Result<(), Fault> {
    let open_mpi = OpenMpi::find()?;
    let mut arguments = arguments(options)?;
    arguments.push(openmpi::libmpi(&open_mpi.mpirun).into());
    check(&open_mpi, &arguments)?;

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for turn in 0..2 * JOBS_EACH {
        // Each layer goes first as often, so that a drift favours neither.
        match turn % 4 {
            0 | 3 => ours.push(run(launch::mpirun(arguments.clone())?, true, false)?),
            _ => theirs.push(run(default_layer(&open_mpi, &arguments), false, false)?),
        }
    }
    let layer = theirs[0].marked(rank::LAYER).next().unwrap_or("?");
    println!("Speed: the median of {JOBS_EACH} jobs on each layer, with their range\n");
    println!("{}", table::heading(&format!("default ({layer})")));
    let (mut faster, mut slower) = (0, 0);
    for ((case, ours), theirs) in CASES.iter().zip(spreads(&ours)?).zip(spreads(&theirs)?) {
        println!("{}", table::row(case, ours, theirs));
        match Claim::of(ours, theirs) {
            Claim::Faster(_) => faster += 1,
            Claim::Slower(_) => slower += 1,
            Claim::Unclear => {}
        }
    }
    let rows = CASES.len();
    println!(
        "\nPASSED: all data was right. Of {rows} rows, tagmq was clearly faster in {faster} \
         and slower in {slower}."
    );
    Ok(())
}

/// Runs the job that checks the data, and learns its route from its log.
fn check(open_mpi: &OpenMpi, arguments: &[OsString]) -> Result<(), Fault> {
    let assignments = Options::read(arguments).assignments;
    let parameters = Parameters::read(&open_mpi.mpirun, &assignments);
    let is_verbose = !matches!(parameters.value("mtl_tagmq_verbose"), None | Some("" | "0"));
    let mut job = launch::mpirun([arguments, &["--check".into()]].concat())?;
    if !is_verbose {
        job.env(format!("{}mtl_tagmq_verbose", parameters::PREFIX), "1");
    }
    println!("Two ranks under Open MPI {}", open_mpi.version);
    let printed = run(job, true, true)?;
    let is_shown = |line: &&str| is_verbose || !line.contains("tagmq: rank ");
    printed
        .stderr
        .lines()
        .filter(is_shown)
        .for_each(|line| eprintln!("{line}"));
    println!("Route: {}", route(&printed.stderr));
    let checked = printed
        .marked(rank::CHECKED)
        .next()
        .ok_or_else(lost_output)?;
    println!("Data:  right in {checked}, each in buffers mapped afresh");
    Ok(())
}

/// Each rank has logged the route to the other, and the other's host.
fn route(log: &str) -> String {
    let parts = log
        .lines()
        .filter_map(|line| line.split_once(ROUTE)?.1.split_once(" on "));
    let mut parts = Vec::from_iter(parts.map(|(route, host)| (route, host.trim())));
    parts.sort_unstable();
    parts.dedup();
    match parts[..] {
        [(route, one), (_, other)] => format!("{route}, between {one} and {other}"),
        [(route, host)] => format!("{route}, within {host} (--host A,B tests a network)"),
        _ => "unknown, as mpirun's options kept the ranks' log from here".into(),
    }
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
    match Parameters::read(&open_mpi.mpirun, &Options::read(arguments).assignments).value("mtl") {
        None | Some("") => set("mtl", "^tagmq"),
        Some(excluded) if excluded.starts_with('^') => set("mtl", &format!("{excluded},tagmq")),
        Some(named) if parameters::allows(named, "tagmq") => set("pml", "ob1"),
        Some(_) => {}
    }
    command
}

/// Ends the command with its verdict if tagmq has delivered wrong data.
fn run(mut job: Command, is_tagmq: bool, keeps_stderr: bool) -> Result<Printed, Fault> {
    if env::var_os("MPIEXEC_TIMEOUT").is_none() {
        job.env("MPIEXEC_TIMEOUT", TIME_LIMIT);
    }
    if !keeps_stderr {
        job.stderr(Stdio::inherit());
    }
    let output = job.stdin(Stdio::null()).output();
    let output = output.map_err(|error| openmpi::cannot_start("mpirun", &error))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it).into());
    let printed = Printed { stdout, stderr };
    if output.status.success() {
        return Ok(printed);
    }
    let others = printed
        .stdout
        .lines()
        .filter(|line| !line.contains("bench "));
    others
        .chain(printed.stderr.lines())
        .for_each(|line| eprintln!("{line}"));
    if let Some(wrong) = printed.marked(rank::WRONG).next().filter(|_| is_tagmq) {
        println!("FAILED: on tagmq, {wrong}. Report this with the output of `tagmq info`.");
        process::exit(WRONG_DATA);
    }
    let layer = if is_tagmq {
        "tagmq"
    } else {
        "the default layer"
    };
    println!("FAILED: a job on {layer} did not finish.");
    Err(Fault::new(
        format!("the job on {layer} did not finish ({})", output.status),
        "see the messages above, and `tagmq info`",
    ))
}

/// One for each case.
fn spreads(jobs: &[Printed]) -> Result<Vec<Spread>, Fault> {
    let figures = |job: &Printed| {
        let figures = job
            .marked(rank::SECONDS)
            .filter_map(|text| text.parse().ok());
        Some(Vec::<f64>::from_iter(figures)).filter(|it| it.len() == CASES.len())
    };
    let jobs: Vec<_> = jobs
        .iter()
        .map(figures)
        .collect::<Option<_>>()
        .ok_or_else(lost_output)?;
    let spread = |case| Spread::of(jobs.iter().map(|job| job[case]));
    Ok((0..CASES.len()).map(spread).collect())
}

fn lost_output() -> Fault {
    Fault::new(
        "the ranks' results did not reach `tagmq bench`",
        "give mpirun no option that redirects their output",
    )
}

impl Printed {
    /// What follows `mark` in each line of results that has it.
    fn marked<'a>(&'a self, mark: &'a str) -> impl Iterator<Item = &'a str> {
        self.stdout
            .lines()
            .filter_map(move |line| Some(line.split_once(mark)?.1.trim()))
    }
}
