//! `tagmq why`: finds a running job on this host, asks it, and prints the answer.

mod json;

use std::{fs, iter, process};

use tagmq::internals::transport::Fault;
use tagmq::internals::why::socket::{self, Address, AskError};
use tagmq::internals::why::{self, Call, RankSet, Seen, Sources, clip};

/// The start of the name of a process that starts ranks.
const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orte", "prte", "slurmstepd"];

pub fn print(pid: Option<u32>, is_json: bool) -> Result<(), Fault> {
    let mut ranks = find_job(pid)?;
    // Those that can answer come first.
    ranks.sort_by_key(|rank| is_stopped(rank.pid));
    let mut survey = socket::ask(&ranks).map_err(|error| unanswered(&ranks, &error))?;
    for rank in &ranks {
        if let Some(Seen::Absent { pid, .. }) = survey.0.get_mut(rank.rank as usize) {
            *pid = Some(rank.pid);
        }
    }
    let (finding, mut sources) = (why::analyse(&survey), Sources::default());
    let locate = &mut |call: &Call| sources.locate(call);
    match is_json {
        true => println!("{}", json::json(&survey, &finding, locate)),
        false => print!("{}", why::text(&survey, &finding, locate)),
    }
    Ok(())
}

/// The job's ranks on this host.
fn find_job(pid: Option<u32>) -> Result<Vec<Address>, Fault> {
    let all = Address::all().map_err(|error| {
        let cause = format!("/proc/net/unix, which lists the jobs, cannot be read: {error}");
        Fault::new(cause, "mount /proc")
    })?;
    let mut jobs = Vec::from_iter(all.chunk_by(|one, next| one.job == next.job));
    // A child that a rank forked can keep its socket open after the job has ended.
    let is_alive = |job: &&[Address]| job.iter().any(|rank| parent(rank.pid).is_some());
    if jobs.iter().any(is_alive) {
        jobs.retain(is_alive);
    }
    if let Some(pid) = pid {
        // A spawned job has the same launcher, and may descend from a rank.
        let has_rank = |job: &&[Address]| job.iter().any(|rank| rank.pid == pid);
        match jobs.iter().any(has_rank) {
            true => jobs.retain(has_rank),
            false => jobs.retain(|job| job.iter().any(|rank| has_launched(pid, rank.pid))),
        }
    }
    let remedy = "run this on a host that has one of the job's ranks, as the job's user, once \
                  MPI_Init has returned";
    match (&jobs[..], pid) {
        ([job], _) => Ok(job.to_vec()),
        ([], None) => Err(Fault::new("you have no tagmq job on this host", remedy)),
        ([], Some(pid)) => {
            let cause =
                format!("process {pid} is no rank or launcher of a tagmq job of yours here");
            Err(Fault::new(cause, remedy))
        }
        _ => {
            let cause = format!("you have {} tagmq jobs on this host", jobs.len());
            let list = String::from_iter(jobs.iter().map(|job| describe(&job[0])));
            Err(Fault::new(cause, format!("choose one:{list}")))
        }
    }
}

fn describe(rank: &Address) -> String {
    let command = read(rank.pid, "cmdline").replace('\0', " ");
    let (pid, size, command) = (rank.pid, rank.size, clip(command.trim()));
    format!("\n  tagmq why {pid}    # -n {size} {command}")
}

fn unanswered(ranks: &[Address], error: &AskError) -> Fault {
    let stopped = ranks.iter().filter(|rank| is_stopped(rank.pid));
    let stopped: RankSet = stopped.map(|rank| rank.rank).collect();
    let remedy = match error {
        AskError::Silent if !stopped.is_empty() => {
            format!("ask on another of its hosts, or continue what is stopped here: {stopped}")
        }
        AskError::Silent => "with helper=0, a rank answers only inside MPI".into(),
        AskError::Interrupted => "ask again if it is still running".into(),
        AskError::OtherVersion => "ask with the tagmq that started it".into(),
    };
    Fault::new(format!("the job gave no answer: {error}"), remedy)
}

fn has_launched(launcher: u32, rank: u32) -> bool {
    let lineage = |pid| iter::successors(Some(pid), |&pid| parent(pid).filter(|&pid| pid > 0));
    let name = read(launcher, "comm");
    // The shell that we run in has not launched every job that was started from it.
    let is_likely = LAUNCHERS.iter().any(|known| name.starts_with(known))
        || launcher != 1 && lineage(process::id()).all(|ours| ours != launcher);
    is_likely && lineage(rank).any(|pid| pid == launcher) || is_srun_of(launcher, rank)
}

/// srun is no ancestor of its tasks, but tells them the port on which it listens.
fn is_srun_of(srun: u32, rank: u32) -> bool {
    let variables = read(rank, "environ");
    let mut variables = variables.split('\0');
    let port = variables.find_map(|variable| variable.strip_prefix("SLURM_SRUN_COMM_PORT="));
    let Some(port) = port.and_then(|port| port.parse::<u16>().ok()) else {
        return false;
    };
    let files = fs::read_dir(format!("/proc/{srun}/fd"))
        .into_iter()
        .flatten();
    let files = Vec::from_iter(files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()));
    let sockets = read(srun, "net/tcp") + &read(srun, "net/tcp6");
    sockets
        .lines()
        .any(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, local, _, _, _, _, _, _, _, inode, ..] => {
                local.ends_with(&format!(":{port:04X}"))
                    && files.contains(&format!("socket:[{inode}]").into())
            }
            _ => false,
        })
}

fn parent(pid: u32) -> Option<u32> {
    status(pid, "PPid:")?.parse().ok()
}

fn is_stopped(pid: u32) -> bool {
    status(pid, "State:").is_some_and(|state| state.starts_with(['T', 't']))
}

fn status(pid: u32, field: &str) -> Option<String> {
    let status = read(pid, "status");
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().into())
}

/// Empty if the process has gone.
fn read(pid: u32, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}
