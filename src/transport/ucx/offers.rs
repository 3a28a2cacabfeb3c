//! Keeps a peer's rendezvous request until the engine has matched its message.

use std::collections::HashMap;

use super::link::Posted;
use super::worker::{Announcement, Worker};
use crate::engine::PeerId;

/// The offers of which only one half has come: UCX's request, or the engine's answer.
#[derive(Default)]
pub struct Offers(HashMap<(PeerId, u64), Half>);

enum Half {
    Arrived(Announcement),
    Taken(Posted),
    Refused,
}

impl Offers {
    /// For the callback. Returns where the payload goes, if that is known already.
    pub fn arrive(&mut self, from: PeerId, tag: u64, request: &mut Announcement) -> Option<Posted> {
        match self.0.remove(&(from, tag)) {
            Some(Half::Taken(posted)) => return Some(posted),
            Some(Half::Refused) => request.dismiss(),
            // No correct peer repeats a tag, so the second is rejected.
            Some(first) => _ = self.0.insert((from, tag), first),
            None => _ = self.0.insert((from, tag), Half::Arrived(request.keep())),
        }
        None
    }

    /// Returns both halves, if the request has come.
    pub fn take(&mut self, tag: u64, posted: Posted) -> Option<(Announcement, Posted)> {
        let name = (posted.token.peer(), tag);
        if let Some(Half::Arrived(request)) = self.0.remove(&name) {
            return Some((request, posted));
        }
        self.0.insert(name, Half::Taken(posted));
        None
    }

    pub fn refuse(&mut self, worker: &Worker, from: PeerId, tag: u64) {
        match self.0.remove(&(from, tag)) {
            Some(Half::Arrived(request)) => worker.release(request),
            _ => _ = self.0.insert((from, tag), Half::Refused),
        }
    }

    /// Lets go of the requests of the chosen peers, and returns the receives that waited for one.
    pub fn forget(&mut self, worker: &Worker, is_chosen: impl Fn(PeerId) -> bool) -> Vec<Posted> {
        let mut waiting = Vec::new();
        for (_, half) in self.0.extract_if(|&(peer, _), _| is_chosen(peer)) {
            match half {
                Half::Arrived(request) => worker.release(request),
                Half::Taken(posted) => waiting.push(posted),
                Half::Refused => {}
            }
        }
        waiting
    }
}
