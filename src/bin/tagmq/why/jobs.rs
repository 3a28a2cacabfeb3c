//! Finds the job that the user means, among those on this host.

use std::{fs, io, iter, process};

use tagmq::internals::socket::{Address, AskError};
use tagmq::internals::transport::Fault;
use tagmq::internals::why::{RankSet, shorten};

/// Of a command in the list of jobs.
const LONGEST_COMMAND: usize = 100;

/// The start of the name of a process that starts ranks.
const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orte", "prte", "slurmstepd"];

/// A `RunningJob` can be asked by this process, for as long as it is held.
pub struct RunningJob {
    /// Its ranks on this host. Those that can answer come first.
    pub ranks: Vec<Address>,
    _owner: Option<Impersonation>,
}

/// An `Impersonation` gives root the rights of a job's user until it is dropped. So a rank need
/// trust nobody else, and a job cannot have root read a file for it.
struct Impersonation {
    own_group: u32,
}

impl RunningJob {
    /// `command` is the subcommand that asks.
    pub fn find(command: &str, pid: Option<u32>) -> Result<Self, Fault> {
        let jobs = candidates(pid)?;
        let remedy = "run this on a host that has one of the job's ranks, as the job's user, once \
                      MPI_Init has returned";
        match (&jobs[..], pid) {
            ([job], _) => {
                let (_owner, mut ranks) = (Impersonation::of(&job[0]), job.clone());
                ranks.sort_by_key(|rank| is_stopped(rank.pid));
                Ok(Self { ranks, _owner })
            }
            ([], None) => Err(Fault::new("you have no tagmq job on this host", remedy)),
            ([], Some(pid)) => {
                let cause =
                    format!("process {pid} is no rank or launcher of a tagmq job of yours here");
                Err(Fault::new(cause, remedy))
            }
            _ => {
                let cause = format!("you have {} tagmq jobs on this host", jobs.len());
                let list = String::from_iter(jobs.iter().map(|job| describe(command, &job[0])));
                Err(Fault::new(cause, format!("choose one:{list}")))
            }
        }
    }

    pub fn unanswered(&self, error: &AskError) -> Fault {
        let stopped = self.ranks.iter().filter(|rank| is_stopped(rank.pid));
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
}

/// The user's own jobs, or those that a process id stands for. Root may name anybody's.
fn candidates(pid: Option<u32>) -> Result<Vec<Vec<Address>>, Fault> {
    let mut all = Address::all().map_err(|error| {
        let cause = format!("/proc/net/unix, which lists the jobs, cannot be read: {error}");
        Fault::new(cause, "mount /proc")
    })?;
    let us = rustix::process::geteuid().as_raw();
    let may_ask = |rank: &Address| {
        rank.user == us
            || us == 0 && pid.is_some() && effective(rank.pid, "Uid:") == Some(rank.user)
    };
    all.retain(may_ask);
    let is_one_job = |one: &Address, next: &Address| (one.user, one.job) == (next.user, next.job);
    let mut jobs = Vec::from_iter(all.chunk_by(is_one_job).map(Vec::from));
    if let Some(pid) = pid {
        jobs.retain(|job| {
            job.iter()
                .any(|it| it.pid == pid || has_launched(pid, it.pid))
        });
    }
    // Anyone can give a socket any name.
    for job in &mut jobs {
        let _owner = Impersonation::of(&job[0]);
        job.retain(Address::is_ours);
    }
    jobs.retain(|job| !job.is_empty());
    // A child that a rank forked can keep its socket open after the job has ended.
    prefer(&mut jobs, |rank| parent(rank.pid).is_some());
    // A spawned job has the same launcher, and may descend from a rank.
    prefer(&mut jobs, |rank| Some(rank.pid) == pid);
    Ok(jobs)
}

/// Keeps only the jobs that have such a rank, if there are any.
fn prefer(jobs: &mut Vec<Vec<Address>>, is_good: impl Fn(&Address) -> bool) {
    if jobs.iter().flatten().any(&is_good) {
        jobs.retain(|job| job.iter().any(&is_good));
    }
}

impl Impersonation {
    /// `None` if the rank is this user's, or the system refuses. It then answers or not as usual.
    fn of(rank: &Address) -> Option<Self> {
        (rank.user != rustix::process::geteuid().as_raw()).then_some(())?;
        let (group, groups) = (effective(rank.pid, "Gid:")?, status(rank.pid, "Groups:")?);
        let groups =
            Vec::<u32>::from_iter(groups.split_whitespace().filter_map(|it| it.parse().ok()));
        let own_group = rustix::process::getegid().as_raw();
        let guard = Self { own_group };
        // SAFETY: the list is as long as we say, and the other calls touch no memory.
        let is_done = unsafe {
            libc::setgroups(groups.len(), groups.as_ptr()) == 0
                && libc::setegid(group) == 0
                && libc::seteuid(rank.user) == 0
        };
        is_done.then_some(guard)
    }
}

impl Drop for Impersonation {
    fn drop(&mut self) {
        // SAFETY: these calls touch no memory.
        if unsafe { libc::seteuid(0) != 0 || libc::setegid(self.own_group) != 0 } {
            eprintln!(
                "tagmq: cannot become root again: {}",
                io::Error::last_os_error()
            );
        }
    }
}

fn describe(asking: &str, rank: &Address) -> String {
    let line = read(rank.pid, "cmdline").replace('\0', " ");
    // The program's folder is the first thing to go from a long command.
    let program = line.split(' ').next().unwrap_or_default();
    let folder = program.rfind('/').filter(|_| line.len() > LONGEST_COMMAND);
    let command = shorten(
        line[folder.map_or(0, |at| at + 1)..].trim(),
        LONGEST_COMMAND,
    );
    format!(
        "\n  tagmq {asking} {}    # -n {} {command}",
        rank.pid, rank.size
    )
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

/// The effective one of a process's users or groups.
fn effective(pid: u32, field: &str) -> Option<u32> {
    status(pid, field)?.split_whitespace().nth(1)?.parse().ok()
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
