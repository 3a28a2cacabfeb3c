//! What the system says of the job, and of this rank's use of its processors.

use std::path::Path;
use std::time::SystemTime;
use std::{env, fs};

use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Where Slurm, PBS, LSF and Grid Engine give a job's number.
const JOB_VARIABLES: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID"];

/// A `Job` names the run that a report is about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub program: String,
    /// With its arguments, as one rank was given it.
    pub command: String,
    pub id: String,
    /// How many ranks it has.
    pub size: u32,
    /// When the figures were taken, in seconds since 1970.
    pub time: u64,
}

/// `Usage` counts from the start of the process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// For all its threads.
    pub cpu_seconds: f64,
    /// Its first thread was ready to run, but had no core. 0 where the kernel does not count it.
    pub queued_seconds: f64,
}

impl Job {
    /// The job of this process. `number` is the launcher's, which serves without a scheduler.
    pub fn this(number: u32, size: u32) -> Self {
        let words = Vec::from_iter(env::args_os().map(|it| it.display().to_string()));
        let program = words.first().and_then(|it| Path::new(it).file_name());
        let scheduled = JOB_VARIABLES.iter().find_map(|name| env::var(name).ok());
        Self {
            program: program.unwrap_or_default().display().to_string(),
            command: words.join(" "),
            id: scheduled.unwrap_or_else(|| number.to_string()),
            size,
            time: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs(),
        }
    }
}

impl Usage {
    pub fn now() -> Self {
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        let counts = fs::read_to_string("/proc/self/schedstat").unwrap_or_default();
        let queued = counts
            .split(' ')
            .nth(1)
            .and_then(|it| it.parse::<f64>().ok());
        Self {
            cpu_seconds: cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9,
            queued_seconds: queued.unwrap_or(0.0) / 1e9,
        }
    }

    /// Those that the first thread may run on.
    pub fn cores() -> Vec<u32> {
        let allowed = sched_getaffinity(Some(rustix::process::getpid())).unwrap_or_default();
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        cores.map(|core| core as u32).collect()
    }
}
