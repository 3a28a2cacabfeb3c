//! The sentence on what matters most.

use std::collections::BTreeSet;

use super::profile::{Profile, Report};
use super::units::{counted, share, time};

/// A smaller share of the job's time is not worth a user's attention.
const NOTABLE: f64 = 0.1;

pub fn sentence(report: &Report) -> String {
    let whole = report.mean(|it| it.seconds);
    let in_mpi = report.mean(Profile::in_mpi).min(whole);
    let part = share(in_mpi, whole);
    if let Some(sentence) = imbalance(report) {
        return sentence;
    }
    match report.calls().first() {
        Some(&(call, seconds)) if in_mpi > NOTABLE * whole => format!(
            "The ranks spend {part} of their time in MPI, and {} of that in {call}.",
            share(seconds, report.mean(Profile::in_mpi))
        ),
        _ => format!("MPI is not what takes the time: the ranks spend {part} of it there."),
    }
}

/// Goes by the time outside MPI. Whom a rank waited for would mislead: a delay is passed on from
/// neighbour to neighbour, and down the tree of a collective.
fn imbalance(report: &Report) -> Option<String> {
    let mut ranks = Vec::from_iter(&report.ranks);
    ranks.sort_by(|left, right| right.outside_mpi().total_cmp(&left.outside_mpi()));
    let longest = ranks.first()?.outside_mpi();
    let typical = ranks[ranks.len() / 2].outside_mpi();
    if longest - typical <= NOTABLE * report.seconds() {
        return None;
    }
    let slow = ranks.partition_point(|it| it.outside_mpi() > (longest + typical) / 2.0);
    let (slow, others) = ranks.split_at(slow);
    let sum = |figure: fn(&Profile) -> f64| others.iter().map(|it| figure(it)).sum::<f64>();
    let waiting = share(sum(|it| it.in_mpi().min(it.seconds)), sum(|it| it.seconds));

    let numbers = BTreeSet::from_iter(slow.iter().map(|it| it.rank));
    let numbers = Vec::from_iter(numbers.iter().map(u32::to_string));
    let subject = match &*numbers {
        [only] => format!("Rank {only} holds the job up: it computes for"),
        [first @ .., last] if first.len() < 4 => {
            format!(
                "Ranks {} and {last} hold the job up: they compute for up to",
                first.join(", ")
            )
        }
        _ => {
            let host = &slow[0].host;
            let is_one_host =
                slow.iter().all(|it| it.host == *host) && others.iter().any(|it| it.host != *host);
            let place = if is_one_host {
                format!(", all on {host},")
            } else {
                String::new()
            };
            let ranks = counted(slow.len(), "rank");
            format!(
                "{ranks}{place} hold the job up: rank {} computes for",
                slow[0].rank
            )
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
