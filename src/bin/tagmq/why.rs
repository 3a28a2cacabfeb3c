//! `tagmq why` and `tagmq report`: they ask a running job on this host, and print the answer.

mod jobs;
mod json;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use tagmq::internals::report::{self, Destination, Extent, Lease, Report};
use tagmq::internals::socket::{self, AskError};
use tagmq::internals::stack::{Call, Sources};
use tagmq::internals::transport::Fault;
use tagmq::internals::why::{self, Cause, Seen};

use self::jobs::RunningJob;

/// For how long `tagmq why` watches a job that is not stuck.
const BRIEF_WATCH: Duration = Duration::from_secs(1);
/// Between the looks at a watched job. If it ends, the last of them is its report.
const SHORTEST_LOOK: Duration = Duration::from_secs(2);
const LONGEST_LOOK: Duration = Duration::from_secs(20);
/// A lease lasts this much longer than is needed, which is more than an answer takes.
const SPARE_LEASE: Duration = Duration::from_secs(8);

pub fn print(pid: Option<u32>, is_json: bool) -> Result<(), Fault> {
    let job = RunningJob::find("why", pid)?;
    let mut survey = socket::ask_survey(&job.ranks).map_err(|error| job.unanswered(&error))?;
    for rank in &job.ranks {
        if let Some(Seen::Absent { pid, .. }) = survey.0.get_mut(rank.rank as usize) {
            *pid = Some(rank.pid);
        }
    }
    let (finding, mut sources) = (why::analyse(&survey), Sources::default());
    sources.prepare(survey.calls());
    let frames = &mut |call: &Call| sources.frames(call);
    if is_json {
        println!("{}", json::json(&survey, &finding, frames));
        return Ok(());
    }
    let text = why::text(&survey, &finding, frames);
    let is_moving = finding.cause == Cause::Nothing && finding.suspects.is_empty();
    let watched = is_moving.then(|| watch(&job, BRIEF_WATCH).ok()).flatten();
    let Some(report) = watched else {
        print!("{text}");
        return Ok(());
    };
    let (waits, pid) = (report::waits(&report), pid.unwrap_or(job.ranks[0].pid));
    match waits.is_empty() {
        true => print!("{text}"),
        false => print!("Running: no rank is stuck, but in the last second:\n\n{waits}"),
    }
    println!("\nTo see where the time goes, run: tagmq report {pid}");
    Ok(())
}

pub fn report(pid: Option<u32>, length: Duration, file: Option<&Path>) -> Result<(), Fault> {
    let unwritable = |cause| Fault::new(cause, "give -o a file that you can write");
    let destination = file
        .map(Destination::check)
        .transpose()
        .map_err(unwritable)?;
    // Root acts as the job's user for as long as the job is held, and as itself for the file.
    let report = {
        let job = RunningJob::find("report", pid)?;
        watch(&job, length).map_err(|error| job.unanswered(&error))?
    };
    print!("{}", report::overview(&report));
    destination.map_or(Ok(()), |it| it.write(&report).map_err(unwritable))
}

/// A number of seconds, or a time such as `2m`.
pub fn parse_length(text: &str) -> Result<Duration, &'static str> {
    let length = fundu::parse_duration(text.trim()).ok();
    let length = length.filter(|it| !it.is_zero() && it.as_secs() < u32::MAX.into());
    length.ok_or("give a number of seconds that is above 0")
}

fn watch(job: &RunningJob, length: Duration) -> Result<Report, AskError> {
    let watcher = RandomState::new().hash_one(()) as u32;
    let ask = |lease: Duration| {
        let milliseconds = lease.as_millis() as u32;
        socket::ask_snapshot(
            &job.ranks,
            Lease {
                watcher,
                milliseconds,
            },
        )
    };
    let interval = (length / 5).clamp(SHORTEST_LOOK, LONGEST_LOOK);
    ask(interval + SPARE_LEASE)?;
    let (start, mut latest, mut is_last) = (Instant::now(), None, false);
    while !is_last {
        let left = length.saturating_sub(start.elapsed());
        thread::sleep(left.min(interval));
        is_last = left <= interval;
        match ask(if is_last {
            Duration::ZERO
        } else {
            interval + SPARE_LEASE
        }) {
            Ok(snapshot) => latest = Some(snapshot),
            Err(_) if latest.is_some() => {
                eprintln!("tagmq: the job ended or stopped, so its report is for a shorter time");
                break;
            }
            Err(_) => break,
        }
    }
    let snapshot = latest.ok_or(AskError::Interrupted)?;
    Ok(Report::new(
        snapshot,
        Extent::Watched,
        &mut Sources::default(),
    ))
}
