//! What a proof of deadlock needs to know: that nothing is under way.

use super::send::Stage;
use super::{Client, Engine, PeerId};

/// One end's counts. Nothing that could complete a request is in flight on a link whose two ends
/// mirror each other, unless one of them [`Engine::is_moving`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkCounts {
    pub sent: u64,
    pub received: u64,
    /// Our sends that wait to hear of their match.
    pub offered: u32,
    /// The peer's sends that wait for a match here.
    pub held: u32,
}

impl<C: Client> Engine<C> {
    /// The links that have carried a message.
    pub fn link_counts(&self) -> impl Iterator<Item = (PeerId, LinkCounts)> + use<C> {
        let mut links = Vec::from_iter(self.peers.iter().map(|peer| LinkCounts {
            sent: peer.traffic.sent_messages(),
            received: peer.traffic.received_messages,
            ..LinkCounts::default()
        }));
        for (_, send) in &self.sends {
            links[send.peer.index()].offered += u32::from(awaits_match(send.stage));
        }
        let unexpected = self.unexpected.entries().map(|(_, _, arrival)| arrival);
        for arrival in unexpected.chain(self.claimed.iter().map(|(_, (_, arrival))| arrival)) {
            links[arrival.peer.index()].held += u32::from(arrival.send.is_some());
        }
        let links = (0..).map(PeerId).zip(links);
        links.filter(|(_, counts)| *counts != LinkCounts::default())
    }

    /// Whether a request of ours or a peer's could finish with no new act of any program.
    pub fn is_moving(&self) -> bool {
        let mut sends = self.sends.iter().map(|(_, send)| send);
        let is_sending = sends.any(|send| send.is_cancelling || !awaits_match(send.stage));
        is_sending || !self.receives.is_empty() || self.may_yet_fetch()
    }
}

fn awaits_match(stage: Stage) -> bool {
    matches!(stage, Stage::AwaitingMatch { .. } | Stage::Local(_))
}
