//! The sentence on what matters most.

use std::collections::{BTreeMap, BTreeSet};

use super::merged::{CallSite, Report};
use super::profile::Profile;
use super::units::{self, counted, share, time};
use crate::diagnose::why::RankSet;

/// A smaller share of the job's time is not worth a user's attention.
pub const NOTABLE: f64 = 0.1;

/// Each cause is tried before those that it could be mistaken for.
pub fn sentence(report: &Report) -> String {
    if report.ranks.is_empty() {
        return "There are no figures yet: the job had only just started.".into();
    }
    let with_files = |it: &Profile| it.outside_mpi() + it.file_seconds;
    shared_cores(report)
        .or_else(|| moving_imbalance(report))
        .or_else(|| imbalance(report, Profile::outside_mpi, ["computes", "compute"]))
        .or_else(|| {
            imbalance(
                report,
                with_files,
                ["computes and does file I/O", "compute and do file I/O"],
            )
        })
        .or_else(|| files(report))
        .unwrap_or_else(|| in_general(report))
}

/// A warning, if the ranks lacked a processor for a reason that the first sentence does not give.
pub fn caveat(report: &Report) -> Option<String> {
    let (whole, queued) = (
        report.mean(|it| it.seconds),
        report.mean(|it| it.queued_seconds),
    );
    (queued > 2.0 * NOTABLE * whole && shared_cores(report).is_none()).then(|| {
        format!(
            "Other work kept the ranks off their cores for {} of the time.",
            share(queued, whole)
        )
    })
}

/// Ranks that take turns on a core wait for each other however fast MPI is.
fn shared_cores(report: &Report) -> Option<String> {
    let mut groups = BTreeMap::<_, Vec<&Profile>>::new();
    for rank in report.ranks.iter().filter(|it| !it.cores.is_empty()) {
        groups
            .entry((&rank.host, &rank.cores))
            .or_default()
            .push(rank);
    }
    groups.into_iter().find_map(|((host, cores), ranks)| {
        let sum = |figure: fn(&Profile) -> f64| ranks.iter().map(|it| figure(it)).sum::<f64>();
        let (whole, used) = (sum(|it| it.seconds), sum(|it| it.cpu_seconds));
        let (queued, room) = (
            sum(|it| it.queued_seconds),
            report.seconds() * cores.len() as f64,
        );
        // Ranks that mostly sleep can share a core at no cost. If they hardly get it at all, it is
        // other work that has it.
        let is_short = match queued > 0.0 {
            true => queued > 1.5 * NOTABLE * whole && used + queued > room && used > NOTABLE * room,
            false => used > (1.0 - NOTABLE) * room,
        };
        (ranks.len() > cores.len() && is_short).then(|| {
            let ranks = RankSet::from_iter(ranks.iter().map(|it| it.rank)).to_string();
            format!(
                "{} share {} on {host}, so each gets only {} of a processor.",
                ranks
                    .strip_prefix('r')
                    .map_or(ranks.clone(), |rest| format!("R{rest}")),
                match &cores[..] {
                    [only] => format!("core {only}"),
                    _ => format!("{} cores ({})", cores.len(), units::ranges(cores)),
                },
                share(used, whole),
            )
        })
    })
}

/// Goes by each rank's own work. Whom a rank waited for would mislead: a delay is passed on from
/// neighbour to neighbour, and down the tree of a collective.
fn imbalance(report: &Report, work: fn(&Profile) -> f64, [does, do_]: [&str; 2]) -> Option<String> {
    let mut ranks = Vec::from_iter(&report.ranks);
    ranks.sort_by(|left, right| work(right).total_cmp(&work(left)));
    let (longest, typical) = (work(ranks.first()?), work(ranks[ranks.len() / 2]));
    if longest - typical <= NOTABLE * report.seconds() {
        return None;
    }
    let slow = ranks.partition_point(|it| work(it) > (longest + typical) / 2.0);
    let (slow, others) = ranks.split_at(slow);
    let sum = |figure: fn(&Profile) -> f64| others.iter().map(|it| figure(it)).sum::<f64>();
    let waiting = share(sum(|it| it.in_mpi().min(it.seconds)), sum(|it| it.seconds));

    let numbers = BTreeSet::from_iter(slow.iter().map(|it| it.rank));
    let numbers = Vec::from_iter(numbers.iter().map(u32::to_string));
    let subject = match &*numbers {
        [only] => format!("Rank {only} holds the job up: it {does} for"),
        [first @ .., last] if first.len() < 4 => {
            let first = first.join(", ");
            format!("Ranks {first} and {last} hold the job up: they {do_} for up to")
        }
        _ => {
            let (host, ranks) = (&slow[0].host, counted(slow.len(), "rank"));
            let is_one_host =
                slow.iter().all(|it| it.host == *host) && others.iter().any(|it| it.host != *host);
            let place = is_one_host.then(|| format!(", all on {host},"));
            let (place, rank) = (place.unwrap_or_default(), slow[0].rank);
            format!("{ranks}{place} hold the job up: rank {rank} {does} for")
        }
    };
    let rest = match others {
        [only] => format!("rank {} spends {waiting} of its", only.rank),
        _ => format!("the others spend {waiting} of their"),
    };
    Some(format!(
        "{subject} {}, while {rest} time in MPI.",
        time(longest)
    ))
}

fn files(report: &Report) -> Option<String> {
    let (whole, in_files) = (
        report.mean(|it| it.seconds),
        report.mean(|it| it.file_seconds),
    );
    let is_most = in_files > NOTABLE * whole && in_files > report.mean(Profile::in_mpi) / 2.0;
    let site = report
        .sites
        .iter()
        .find(|it| it.call.starts_with("MPI_File_"));
    is_most.then(|| {
        let part = share(in_files.min(whole), whole);
        format!(
            "The ranks spend {part} of their time in file I/O{}.",
            most_in(site)
        )
    })
}

/// All work as much, and yet they wait. Ranks that do no work can only be waiting for the network.
fn moving_imbalance(report: &Report) -> Option<String> {
    let whole = report.mean(|it| it.seconds);
    let waiting = report.mean(|it| it.waiting_seconds).min(whole);
    let others_work = report.mean(Profile::outside_mpi) * (report.ranks.len() - 1) as f64;
    // Even the rank that waits least does so for longer than any rank's extra work could explain.
    let least = report
        .ranks
        .iter()
        .map(|it| it.waiting_seconds)
        .fold(whole, f64::min);
    let longest = report
        .ranks
        .iter()
        .map(Profile::outside_mpi)
        .fold(0.0, f64::max);
    let is_shared = least > longest - report.mean(Profile::outside_mpi) && least > waiting / 2.0;
    let is_most = waiting > NOTABLE * whole && waiting > report.mean(Profile::in_mpi) / 2.0;
    let site = (report.sites.iter()).max_by(|left, right| {
        left.cost
            .waiting_seconds
            .total_cmp(&right.cost.waiting_seconds)
    });
    (is_most && others_work > waiting / 2.0 && is_shared).then(|| {
        format!(
            "The load is uneven, and the late rank keeps changing: the ranks spend {} of their \
             time waiting for each other{}.",
            share(waiting, whole),
            most_in(site)
        )
    })
}

fn in_general(report: &Report) -> String {
    let whole = report.mean(|it| it.seconds);
    let in_mpi = report.mean(Profile::in_mpi).min(whole);
    let part = share(in_mpi, whole);
    match report.calls().first() {
        Some(&(call, seconds)) if in_mpi > NOTABLE * whole => format!(
            "The ranks spend {part} of their time in MPI, and {} of that in {call}.",
            share(seconds, report.mean(Profile::in_mpi))
        ),
        _ => format!("MPI is not what takes the time: the ranks spend {part} of it there."),
    }
}

fn most_in(site: Option<&CallSite>) -> String {
    let title = site.map(|site| format!(", above all in {}", site.title()));
    title.unwrap_or_default()
}
