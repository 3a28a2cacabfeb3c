//! From a survey to a verdict and its cause.

use std::cmp::Reverse;

use super::graph::{self, Graph, Standard};
use super::near_miss::{self, NearMiss};
use super::ranks::{Rank, RankSet};
use super::state::{Activity, Comm, Party};
use super::survey::{Absence, Seen, Survey};
use super::wrong_root::{self, WrongRoot};

/// A member may leave these before the others have entered.
const ROOTED: [&str; 6] = ["Bcast", "Gather", "Scatter", "Scan", "Exscan", "Neighbor"];

/// A `Verdict` says how badly a job is held up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Proved.
    Deadlock,
    /// Ranks wait for one that could still act.
    Waiting,
    Running,
}

/// A `Finding` is what a survey shows.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub verdict: Verdict,
    pub cause: Cause,
    /// The fewest ranks that explain it.
    pub suspects: RankSet,
    /// Those that will never act: surely in a deadlock, and otherwise only probably.
    pub stuck: RankSet,
}

/// A `Cause` is the likeliest reason for the waiting.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    NearMiss(NearMiss),
    WrongRoot(WrongRoot),
    /// A collective has only some of its members. The suspects are the smaller side.
    Collective {
        inside: RankSet,
        outside: RankSet,
    },
    /// These wait for the suspects, which are in `MPI_Finalize`.
    Finalized {
        waiters: RankSet,
    },
    /// Each waits for the next, and the last for the first.
    Cycle(Vec<Rank>),
    /// These wait for the suspects, which could still act.
    Late {
        waiters: RankSet,
    },
    /// The suspects wait for a transfer, a file, a window or another job.
    Elsewhere,
    /// Nobody waits. The suspects, if any, did not answer.
    Nothing,
}

pub fn analyse(survey: &Survey) -> Finding {
    let proved = Graph::new(survey, Standard::Proof);
    let is_proved = proved.is_some();
    let graph = proved.or_else(|| Graph::new(survey, Standard::Likelihood));
    let explained = graph.as_ref().and_then(|graph| explain(survey, graph));
    let (cause, suspects) = explained.unwrap_or_else(|| find_late(survey));
    let verdict = match cause {
        _ if is_proved => Verdict::Deadlock,
        Cause::Nothing => Verdict::Running,
        _ => Verdict::Waiting,
    };
    Finding {
        verdict,
        cause,
        suspects,
        stuck: graph.map(|graph| graph.stuck).unwrap_or_default(),
    }
}

fn explain(survey: &Survey, graph: &Graph) -> Option<(Cause, RankSet)> {
    let core = graph.core(survey);
    if let Some(wrong) = wrong_root::find(survey) {
        let suspects = wrong.suspects();
        return Some((Cause::WrongRoot(wrong), suspects));
    }
    let misses = core.iter();
    let misses = misses.filter_map(|rank| near_miss::find(rank, survey.of(rank).state()?));
    if let Some(miss) = misses.min_by_key(|miss| miss.field) {
        let ends = RankSet::from_iter([miss.sender, miss.receiver]);
        return Some((Cause::NearMiss(miss), ends));
    }
    let is_named = |rank| survey.awaited_by(rank, |need| need.peer != Party::AnyMember);
    busy_pollers(survey, &core)
        .or_else(|| odd_one_out(survey, graph, &core))
        .or_else(|| finalized(survey, &core, is_named))
        .or_else(|| {
            let cycle = graph.cycle(&core)?;
            let ranks = cycle.iter().copied().collect();
            Some((Cause::Cycle(cycle), ranks))
        })
        .or_else(|| finalized(survey, &core, |r| graph::awaited(survey, &graph.stuck, r)))
}

/// A rank that tests between pieces of work is likelier to be slow than stuck.
fn busy_pollers(survey: &Survey, core: &RankSet) -> Option<(Cause, RankSet)> {
    let is_polling = |rank| {
        let state = survey.of(rank).state();
        state.is_some_and(|state| matches!(state.activity, Activity::Polling(_)))
    };
    let (pollers, waiters) = (core.filter(is_polling), core.filter(|r| !is_polling(r)));
    let waiters = waiters.filter(|r| survey.awaited_by(r, |_| true).iter().any(is_polling));
    (!waiters.is_empty()).then_some((Cause::Late { waiters }, pollers))
}

fn finalized(
    survey: &Survey,
    core: &RankSet,
    awaited: impl Fn(Rank) -> RankSet,
) -> Option<(Cause, RankSet)> {
    let gone = |rank| awaited(rank).filter(|peer| survey.of(peer).is_finalizing());
    let waiters = core.filter(|rank| !gone(rank).is_empty());
    let suspects = waiters.iter().flat_map(|r| Vec::from_iter(gone(r).iter()));
    let suspects: RankSet = suspects.collect();
    (!suspects.is_empty()).then_some((Cause::Finalized { waiters }, suspects))
}

fn odd_one_out(survey: &Survey, graph: &Graph, core: &RankSet) -> Option<(Cause, RankSet)> {
    let mut groups: Vec<(Collective<'_>, Vec<Rank>)> = Vec::new();
    for rank in graph.stuck.iter() {
        let Some(collective) = Collective::of(survey, rank) else {
            continue;
        };
        match groups.iter_mut().find(|(one, _)| one.is(&collective)) {
            Some((_, ranks)) => ranks.push(rank),
            None => groups.push((collective, vec![rank])),
        }
    }
    groups.retain(|(_, ranks)| ranks.iter().any(|&rank| core.contains(rank)));
    let (collective, inside) = groups
        .iter()
        .min_by_key(|(_, ranks)| Reverse(ranks.len()))?;
    let inside: RankSet = inside.iter().copied().collect();
    let awaited = |rank| graph::awaited(survey, &graph.stuck, rank);
    let missing: RankSet = match collective.is_rooted() {
        true => inside
            .iter()
            .flat_map(|r| Vec::from_iter(awaited(r).iter()))
            .collect(),
        false => collective.comm.members.clone(),
    };
    let missing = missing.filter(|rank| !inside.contains(rank) && graph.stuck.contains(rank));
    // One that is only held up by another missing member would have come.
    let outside = missing.filter(|rank| {
        let peers = awaited(rank);
        peers.is_empty() || !peers.iter().all(|peer| missing.contains(peer))
    });
    let suspects = match outside.len().cmp(&inside.len()) {
        _ if outside.is_empty() => return None,
        std::cmp::Ordering::Less => outside.clone(),
        std::cmp::Ordering::Greater if !collective.is_rooted() => inside.clone(),
        _ => return None,
    };
    Some((Cause::Collective { inside, outside }, suspects))
}

struct Collective<'a> {
    call: Option<&'a str>,
    comm: &'a Comm,
}

impl<'a> Collective<'a> {
    fn of(survey: &'a Survey, rank: Rank) -> Option<Self> {
        let state = survey.of(rank).state()?;
        let wait = state.wait()?;
        Some(Self {
            call: wait.call.name.as_deref(),
            comm: state.comm(wait.collective()?)?,
        })
    }

    /// The parts of a split communicator share a context.
    fn is(&self, other: &Self) -> bool {
        (self.call, self.comm.context) == (other.call, other.comm.context)
            && self.comm.members == other.comm.members
    }

    /// A wait call does not tell which collective it waits for.
    fn is_rooted(&self) -> bool {
        let name = self.call.and_then(|call| call.strip_prefix("MPI_"));
        name.is_none_or(|name| {
            name == "Reduce"
                || name.starts_with("Wait")
                || ROOTED.iter().any(|r| name.starts_with(r))
        })
    }
}

/// Nothing is stuck, so finds the ranks at the ends of the chains of waiting.
fn find_late(survey: &Survey) -> (Cause, RankSet) {
    let is_late = |rank| !survey.of(rank).is_waiting() && !survey.of(rank).is_finalizing();
    let is_absent = |seen: &Seen| match seen {
        Seen::Absent { absence, .. } => *absence != Absence::Closed,
        _ => false,
    };
    let waiters = survey.those(Seen::is_waiting);
    let awaited = |choose: fn(Party) -> bool| -> RankSet {
        let each = waiters
            .iter()
            .map(|r| survey.awaited_by(r, |need| choose(need.peer)));
        let all = each.flat_map(|peers| Vec::from_iter(peers.iter().filter(|&r| is_late(r))));
        all.collect()
    };
    let finalizing = survey.those(|seen| seen.is_finalizing() && seen.steady().is_some());
    let (named, all) = (awaited(|peer| peer != Party::AnyMember), awaited(|_| true));
    // A wait of Open MPI's own, as on a window, does not tell whom it is for.
    let pollers = survey.those(|seen| seen.steady().is_some_and(|state| state.wait().is_some()));
    let idle = survey.those(|seen| !matches!(seen, Seen::Changing(_)));
    let idle = idle.filter(|rank| is_late(rank) && !pollers.contains(rank));
    let (late, waiters) = match (named.is_empty(), all.is_empty()) {
        (false, _) => (named, waiters),
        (true, false) => (all, waiters),
        _ if !waiters.is_empty() => return (Cause::Elsewhere, ends_of_waiting(survey, &waiters)),
        _ if !pollers.is_empty() && !idle.is_empty() => (idle, pollers),
        _ => (survey.ranks().filter(|&r| is_late(r)).collect(), finalizing),
    };
    if late.is_empty() || waiters.is_empty() {
        return (Cause::Nothing, survey.those(is_absent));
    }
    let absent = late.filter(|rank| is_absent(survey.of(rank)));
    let still = late.filter(|rank| survey.of(rank).steady().is_some());
    let suspects = [absent, still].into_iter().find(|ranks| !ranks.is_empty());
    (Cause::Late { waiters }, suspects.unwrap_or(late))
}

/// Those of the waiters that wait for something other than a rank's next act.
fn ends_of_waiting(survey: &Survey, waiters: &RankSet) -> RankSet {
    let ends = waiters.filter(|rank| {
        let state = survey.of(rank).state();
        state.is_some_and(|s| s.is_moving || s.needs().iter().any(|need| s.is_open(need)))
    });
    if ends.is_empty() {
        waiters.clone()
    } else {
        ends
    }
}
