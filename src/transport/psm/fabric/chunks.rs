//! Posting and withdrawing the receives of chunks and offers.

use std::mem;

use super::super::device::{Chunking, SMALLEST_TRANSFER};
use super::super::envelope::{Name, chunk_tag, is_offer, of_offer, offer_tag};
use super::super::library::{Calls, Error, Tag};
use super::{Note, PsmFabric, Task};
use crate::engine::PeerId;
use crate::transport::network::{Chunk, Token};

impl<C: Calls> PsmFabric<C> {
    pub(super) fn post_or_stage(&mut self, chunk: Chunk) -> Result<(), Error> {
        let link =
            (self.links.get_mut(chunk.peer)).filter(|it| it.device.chunking == Chunking::Staged);
        let Some(link) = link.filter(|_| chunk.region.size() >= SMALLEST_TRANSFER) else {
            return self.post_now(chunk, 0);
        };
        link.staging.push(chunk);
        self.post_staged(chunk.peer, 0);
        Ok(())
    }

    fn post_now(&mut self, chunk: Chunk, slots: usize) -> Result<(), Error> {
        let (token, len) = (chunk.token, chunk.region.size());
        let task = Task::ReceiveChunk { len, slots };
        let tag = self.tag_from(chunk.peer, chunk.tag);
        (self.queue).receive_region(tag, chunk.region, Note { token, task })
    }

    fn tag_from(&self, peer: PeerId, tag: u64) -> Tag {
        match self.links.get(peer).filter(|_| is_offer(tag)) {
            Some(link) => offer_tag(C::GENERATION, Name::of(link.worker), peer.0, tag),
            None => chunk_tag(tag),
        }
    }

    /// Posts the chunks from `peer` for which there is room, now that `freed` slots are free again.
    pub(super) fn post_staged(&mut self, peer: PeerId, mut freed: usize) {
        while let Some(link) = self.links.get_mut(peer) {
            link.staging.release(mem::take(&mut freed));
            let Some((chunk, slots)) = link.staging.pop() else {
                return;
            };
            if let Err(error) = self.post_now(chunk, slots) {
                // It waits again, until the loss of the peer cancels it.
                if let Some(link) = self.links.get_mut(peer) {
                    link.staging.release(slots);
                    link.staging.push(chunk);
                }
                return self.break_link(peer, error);
            }
        }
    }

    /// Returns the tokens of those that had not been matched.
    pub(super) fn withdraw_cancelled(&mut self) -> Vec<Token> {
        let (mut withdrawn, posted): (Vec<_>, Vec<_>) = mem::take(&mut self.cancelled)
            .into_iter()
            .partition(|&token| {
                let link = self.links.get_mut(token.peer());
                link.is_some_and(|link| link.staging.withdraw(token))
            });
        for Note { token, task } in self.queue.cancel(|note| posted.contains(&note.token)) {
            if let Task::ReceiveChunk { slots, .. } = task {
                self.post_staged(token.peer(), slots);
            }
            withdrawn.push(token);
        }
        withdrawn
    }

    pub(super) fn discard_refused(&mut self) {
        while !self.connector.is_busy()
            && let Some((peer, tag)) = self.refused.pop()
            && self.links.get(peer).is_some()
        {
            let tag = self.tag_from(peer, of_offer(tag));
            let (token, task) = (Token::Packet(peer, 0), Task::Discard);
            match (self.queue).discard(tag, Note { token, task }) {
                // As for a chunk, the word to the sender waits for a poll.
                Ok(()) => self.queue.poll(),
                Err(error) => self.break_link(peer, error),
            }
        }
    }
}
