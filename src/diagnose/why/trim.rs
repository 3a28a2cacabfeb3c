//! Keeps a rank's answer short, however long its queues are.

use std::collections::HashSet;

use super::near_miss;
use super::state::{Activity, Need, RankState};

/// An answer lists this many requests and messages, apart from those that the analysis needs.
const LISTED: usize = 8;

/// The oldest this many receives are held against every arrival for near misses.
const RECEIVES_COMPARED: usize = 256;

impl RankState {
    /// Cuts long queues down, without changing whom the rank waits for or losing its near misses.
    pub fn trim(&mut self) {
        self.unmatched_total = self.unmatched.len();
        let compared = &self.needs()[..self.needs().len().min(RECEIVES_COMPARED)];
        let misses = near_miss::best_of(compared, &self.unmatched, LISTED);
        let mut places = 0..;
        self.unmatched.retain(|_| {
            let at = places.next().unwrap_or(0);
            at < LISTED || misses.iter().any(|&(_, _, message)| message == at)
        });
        if let Activity::Polling(wait) | Activity::Blocked(wait) = &mut self.activity {
            wait.needs_total = wait.needs.len();
            let is_wanted = |at| at < LISTED || misses.iter().any(|&(_, need, _)| need == at);
            keep_distinct(&mut wait.needs, is_wanted);
            keep_distinct(&mut wait.background, |_| false);
        }
    }
}

/// Keeps those that are wanted, and the first for each peer.
fn keep_distinct(needs: &mut Vec<Need>, is_wanted: impl Fn(usize) -> bool) {
    let (mut seen, mut places) = (HashSet::new(), 0..);
    needs.retain(|need| {
        let kind = (need.awaits_peer(), need.is_collective());
        seen.insert((need.peer, need.context, kind)) | is_wanted(places.next().unwrap_or(0))
    });
}
