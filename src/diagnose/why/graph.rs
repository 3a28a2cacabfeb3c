//! The wait-for graph: who can never act again, and the part of it that holds up the rest.

use std::collections::VecDeque;

use super::ranks::{Rank, RankSet};
use super::state::{Activity, Need, RankState, Until};
use super::survey::Survey;

/// A short cycle is sought from this many ranks, as each search visits the whole graph.
const CYCLE_SEARCHES: usize = 16;

/// A `Standard` says how sure the graph must be that a rank is stuck.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standard {
    Proof,
    /// Supposes that no test loop gives up, no other thread sends, and no wait is over unseen.
    Likelihood,
}

/// A `Graph` has the ranks that cannot act, and those among them that each waits for.
pub struct Graph {
    pub stuck: RankSet,
    /// By rank. `MPI_Finalize` is nobody's cause, so it has no edges either way.
    edges: Vec<Vec<Rank>>,
}

/// One need of a rank that is not yet known to be free.
struct Pending {
    rank: Rank,
    /// Meeting it is enough to make the rank act.
    is_enough: bool,
    is_met: bool,
}

impl Graph {
    /// `None` unless some wait can never end.
    pub fn new(survey: &Survey, standard: Standard) -> Option<Self> {
        let is_free = find_free(survey, standard);
        let stuck: RankSet = survey.ranks().filter(|&r| !is_free[r as usize]).collect();
        let waits = |rank: Rank| !is_free[rank as usize] && !survey.of(rank).is_finalizing();
        if !stuck.iter().any(waits) {
            return None;
        }
        let edges = survey.ranks().map(|rank| match waits(rank) {
            true => Vec::from_iter(awaited(survey, &stuck, rank).filter(waits).iter()),
            false => Vec::new(),
        });
        let edges = edges.collect();
        Some(Self { stuck, edges })
    }

    /// The waiting ranks that wait for nobody but each other and `MPI_Finalize`.
    pub fn core(&self, survey: &Survey) -> RankSet {
        let mut reversed = vec![Vec::new(); self.edges.len()];
        for (from, edges) in (0..).zip(&self.edges) {
            edges
                .iter()
                .for_each(|&to| reversed[to as usize].push(from));
        }
        let (mut is_ordered, mut order) = (vec![false; reversed.len()], Vec::new());
        for rank in self.stuck.iter().filter(|&r| !survey.of(r).is_finalizing()) {
            order.extend(post_order(&reversed, rank, &mut is_ordered));
        }
        // As in Kosaraju's algorithm, the last to finish lies in a component that has no way out.
        let (mut is_explained, mut is_core) = (vec![false; reversed.len()], is_ordered);
        is_core.fill(false);
        let mut core = Vec::new();
        for &rank in order.iter().rev() {
            if !post_order(&reversed, rank, &mut is_explained).is_empty() {
                core.extend(post_order(&self.edges, rank, &mut is_core));
            }
        }
        core.into_iter().collect()
    }

    /// A short cycle through one of `core`, in the order of waiting, from its lowest rank.
    pub fn cycle(&self, core: &RankSet) -> Option<Vec<Rank>> {
        let starts = core.iter().filter(|&r| !self.edges[r as usize].is_empty());
        let cycles = starts.take(CYCLE_SEARCHES);
        let cycles = cycles.filter_map(|start| self.shortest_cycle(start));
        let mut cycle = cycles.min_by_key(Vec::len)?;
        let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at])?;
        cycle.rotate_left(lowest);
        Some(cycle)
    }

    fn shortest_cycle(&self, start: Rank) -> Option<Vec<Rank>> {
        let mut came_from = vec![None; self.edges.len()];
        let mut queue = VecDeque::from([start]);
        while let Some(rank) = queue.pop_front() {
            for &next in &self.edges[rank as usize] {
                if next == start {
                    let back = std::iter::successors(Some(rank), |&r| came_from[r as usize]);
                    return Some(Vec::from_iter(back).into_iter().rev().collect());
                }
                if came_from[next as usize].is_none() {
                    came_from[next as usize] = Some(rank);
                    queue.push_back(next);
                }
            }
        }
        None
    }
}

/// Whom a stuck rank waits for in vain. A wildcard includes the rank itself, to no purpose.
pub fn awaited(survey: &Survey, stuck: &RankSet, rank: Rank) -> RankSet {
    let Some(state) = survey.of(rank).state() else {
        return RankSet::default();
    };
    let is_vain = |need: &&Need| {
        !state.is_open(need) && state.peers_of(need).all(|peer| stuck.contains(peer))
    };
    let peers = state.needs().iter().filter(is_vain).flat_map(|need| {
        let is_alone = state.peers_of(need).nth(1).is_none();
        state.peers_of(need).filter(move |&r| is_alone || r != rank)
    });
    peers.collect()
}

/// By rank: whether it may yet act. Freedom spreads from those that are not provably at rest.
fn find_free(survey: &Survey, standard: Standard) -> Vec<bool> {
    let size = survey.0.len();
    let (mut unmet, mut watchers) = (vec![0_usize; size], vec![Vec::new(); size]);
    let (mut pending, mut freed, mut met) = (Vec::new(), Vec::new(), Vec::new());
    for rank in survey.ranks() {
        let Some(state) = at_rest(survey, rank, standard) else {
            freed.push(rank);
            continue;
        };
        let Some(wait) = state.wait() else { continue };
        unmet[rank as usize] = wait.needs.len();
        let awaited = wait.needs.iter().map(|n| (n, wait.until == Until::Any));
        for (need, is_enough) in awaited.chain(wait.background.iter().map(|n| (n, true))) {
            let is_in_flight = |peer| !is_drained(survey, rank, peer);
            if state.is_open(need) || state.peers_of(need).any(is_in_flight) {
                met.push(pending.len());
            }
            for peer in state.peers_of(need) {
                watchers[peer as usize].push(pending.len());
            }
            pending.push(Pending {
                rank,
                is_enough,
                is_met: false,
            });
        }
    }
    let mut is_free = vec![false; size];
    while !met.is_empty() || !freed.is_empty() {
        for rank in freed.drain(..) {
            is_free[rank as usize] = true;
            met.append(&mut watchers[rank as usize]);
        }
        for at in met.drain(..) {
            let need = &mut pending[at];
            if !std::mem::replace(&mut need.is_met, true) {
                let unmet = &mut unmet[need.rank as usize];
                *unmet = if need.is_enough {
                    0
                } else {
                    unmet.saturating_sub(1)
                };
                freed.extend((*unmet == 0).then_some(need.rank));
            }
        }
    }
    is_free
}

/// Its state, if it will do nothing until another rank does.
fn at_rest(survey: &Survey, rank: Rank, standard: Standard) -> Option<&RankState> {
    let state = survey.of(rank).steady().filter(|state| !state.is_moving)?;
    let is_lenient = standard == Standard::Likelihood;
    let is_at_rest = match &state.activity {
        Activity::Outside => false,
        // `MPI_Finalize` ends only the world model, and another thread may go on in a session.
        Activity::Finalizing(_) => is_lenient || !state.has_active_threads,
        Activity::Polling(wait) => is_lenient && !wait.needs.is_empty(),
        Activity::Blocked(wait) => {
            (is_lenient || !state.has_active_threads) && !wait.needs.is_empty()
        }
    };
    (is_at_rest && (is_lenient || !state.is_unconfirmed)).then_some(state)
}

/// Whether no message, and no answer to one, is on its way between the two.
fn is_drained(survey: &Survey, one: Rank, other: Rank) -> bool {
    let (Some(ours), Some(theirs)) = (survey.of(one).steady(), survey.of(other).steady()) else {
        return false;
    };
    let (ours, theirs) = (ours.link(other), theirs.link(one));
    one == other
        || (ours.sent, ours.received, ours.offered, ours.held)
            == (theirs.received, theirs.sent, theirs.held, theirs.offered)
}

/// Marks what `start` leads to, and returns those newly marked, each after all that it leads to.
fn post_order(edges: &[Vec<Rank>], start: Rank, is_marked: &mut [bool]) -> Vec<Rank> {
    let (mut order, mut stack) = (Vec::new(), Vec::new());
    if !std::mem::replace(&mut is_marked[start as usize], true) {
        stack.push((start, edges[start as usize].iter()));
    }
    while let Some((rank, rest)) = stack.last_mut() {
        match rest.find(|&&next| !std::mem::replace(&mut is_marked[next as usize], true)) {
            Some(&next) => stack.push((next, edges[next as usize].iter())),
            None => {
                order.push(*rank);
                stack.pop();
            }
        }
    }
    order
}
