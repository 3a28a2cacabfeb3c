//! Starting and finishing sends.

use super::credit::cost;
use super::peer::{Life, Request};
use super::record::{FETCH, Malformed};
use super::{
    Client, Engine, Handoff, Header, Injection, Outcome, Path, PeerId, Record, Source, Task, Wire,
};
use crate::matching::{Handle, Key};

/// When a send may finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    /// Finishes only once a receive has matched.
    Synchronous,
}

/// What became of a send within the call that started it.
#[must_use]
pub enum Started<S> {
    /// Delivered within the call. The client hears nothing of it.
    Finished(S),
    /// The client gets it back, and may have already. The handle is for cancelling.
    Pending(Handle),
}

/// A send that is not over.
pub struct Sending<S> {
    /// `None` once it has been cancelled in the queue, where the entry stays until its turn.
    pub request: Option<S>,
    pub peer: PeerId,
    pub key: Key,
    pub len: usize,
    pub mode: Mode,
    /// Its place among the messages to this peer, once its envelope has begun to leave.
    pub number: u64,
    pub is_cancelling: bool,
    /// Whether the transport holds its buffer for an offer.
    pub is_offered: bool,
    pub stage: Stage,
}

/// How far a send has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Queued,
    /// An eager message that has left as far as `offset`.
    Leaving {
        offset: usize,
    },
    /// An eager message that has left, with a cancel behind it.
    AwaitingCancelAck,
    /// A synchronous message or an RTS that has left.
    AwaitingMatch {
        is_rts: bool,
    },
    Streaming {
        receive: u32,
        offset: usize,
        wanted: usize,
    },
    /// Has its CTS, and waits for its `Task::Bulk`.
    Cleared {
        ticket: u64,
        wanted: usize,
    },
    /// The transport has the buffer.
    Direct,
    /// All its records are with the transport, which still needs polling for them.
    Settling,
    /// It is over, but for the transport's letting go of its offer.
    Releasing {
        outcome: Outcome,
        is_answered: bool,
    },
    /// A send to this process that waits in the unexpected queue.
    Local(Handle),
}

/// The handle of a send that failed at once. Cancelling it finds nothing.
const NO_SEND: Handle = Handle(u32::MAX);

impl<C: Client> Engine<C> {
    #[inline(always)]
    pub fn send(
        &mut self,
        wire: &mut impl Wire,
        to: PeerId,
        key: Key,
        mode: Mode,
        mut request: C::Send,
    ) -> Started<C::Send> {
        let len = request.size();
        let write = |header| wire.send(to, header, len, |into| request.read(0, into));
        match (mode == Mode::Standard)
            .then(|| self.send_short(to, key, len, write))
            .flatten()
        {
            Some(Handoff::Inline) => Started::Finished(request),
            Some(Handoff::Pending) => Started::Pending(self.hold(to, key, request)),
            None => Started::Pending(self.queue(wire, to, key, mode, request)),
        }
    }

    /// A standard send that finishes at once, with no request, and with all its arguments in
    /// registers. If it is declined, use `send`.
    #[inline(always)]
    pub fn inject(
        &mut self,
        wire: &mut impl Wire,
        to: PeerId,
        key: Key,
        bytes: &[u8],
    ) -> Injection {
        let handoff = self.send_short(
            to,
            key,
            bytes.len(),
            #[inline(always)]
            move |header| {
                wire.inject(to, header, bytes)
                    .is_sent()
                    .then_some(Handoff::Inline)
            },
        );
        handoff.is_some().into()
    }

    #[inline(always)]
    fn send_short(
        &mut self,
        to: PeerId,
        key: Key,
        len: usize,
        write: impl FnOnce(Header) -> Option<Handoff>,
    ) -> Option<Handoff> {
        let peer = self.peer(to);
        if len > peer.limits.short || cost(len) > peer.credit.bytes || !peer.envelopes.is_empty() {
            return None;
        }
        let handoff = write(Record::Eager { key }.header())?;
        peer.credit.bytes -= cost(len);
        peer.traffic.count_eager(len);
        Some(handoff)
    }

    /// Keeps a request until the record that the transport has just taken settles.
    #[inline(never)]
    fn hold(&mut self, to: PeerId, key: Key, request: C::Send) -> Handle {
        self.peer(to).unsettled.note(Handoff::Pending);
        let id = self.add_send(to, key, Mode::Standard, request);
        self.sends[id as usize].number = self.peer(to).traffic.sent_messages();
        self.finish_once_settled(to, Request::Send(id));
        Handle(id)
    }

    #[inline(never)]
    fn queue(
        &mut self,
        wire: &mut impl Wire,
        to: PeerId,
        key: Key,
        mode: Mode,
        request: C::Send,
    ) -> Handle {
        if self.peer(to).life != Life::Open {
            self.client.sent(request, Outcome::Failed);
            return NO_SEND;
        }
        let id = self.add_send(to, key, mode, request);
        if to == PeerId::SELF {
            self.send_to_self(id);
        } else {
            self.peer(to).envelopes.push_back(id);
            self.flush_peer(wire, to);
        }
        Handle(id)
    }

    #[inline]
    fn add_send(&mut self, peer: PeerId, key: Key, mode: Mode, request: C::Send) -> u32 {
        self.peer(peer).requests += 1;
        self.sends.insert(Sending {
            len: request.size(),
            request: Some(request),
            peer,
            key,
            mode,
            number: 0,
            is_cancelling: false,
            is_offered: false,
            stage: Stage::Queued,
        }) as u32
    }

    /// The place that the next send will have among the messages to this peer, and whether others
    /// are queued before it. It is lower if any of those is cancelled.
    pub fn next_number(&self, to: PeerId) -> (u64, bool) {
        let peer = &self.peers[to.index()];
        let has_begun = |&id: &u32| self.sends[id as usize].stage != Stage::Queued;
        let queued =
            peer.envelopes.len() - usize::from(peer.envelopes.front().is_some_and(has_begun));
        (peer.traffic.sent_messages() + queued as u64 + 1, queued > 0)
    }

    /// The send that a record names, provided that it is a send to the record's author.
    pub(super) fn send_to(&mut self, from: PeerId, id: u32) -> Option<&mut Sending<C::Send>> {
        self.sends
            .get_mut(id as usize)
            .filter(|send| send.peer == from)
    }

    pub(super) fn on_cts(
        &mut self,
        from: PeerId,
        id: u32,
        receive: u32,
        wanted: usize,
        path: Path,
    ) -> Result<(), Malformed> {
        let (is_fetch, is_open) = (receive == FETCH, self.is_open(from));
        let send = self
            .send_to(from, id)
            .filter(|send| wanted <= send.len && (wanted > 0 || is_fetch && path == Path::Stream))
            .ok_or(Malformed)?;
        // A fetch is no match. The receiver ignores a cancel that crosses it, which we then repeat.
        send.is_cancelling &= is_fetch && is_open;
        let was_refused = send.is_offered;
        match path {
            _ if send.stage != (Stage::AwaitingMatch { is_rts: true }) => return Err(Malformed),
            Path::Stream => {
                send.stage = Stage::Streaming {
                    receive,
                    offset: 0,
                    wanted,
                };
                self.ready_peer(from).streams.push_back(id);
            }
            Path::Direct(ticket) => {
                send.request
                    .as_ref()
                    .and_then(Source::region)
                    .ok_or(Malformed)?;
                send.stage = Stage::Cleared { ticket, wanted };
                self.tasks.push_back(Task::Bulk(id));
            }
        }
        self.tasks.extend(was_refused.then_some(Task::Release(id)));
        Ok(())
    }

    /// Handles `Fin` and `Decline`.
    pub(super) fn on_answer(
        &mut self,
        from: PeerId,
        id: u32,
        outcome: Outcome,
    ) -> Result<(), Malformed> {
        let stage = self.send_to(from, id).ok_or(Malformed)?.stage;
        if !matches!(stage, Stage::AwaitingMatch { .. }) {
            return Err(Malformed);
        }
        self.finish_send(id, outcome);
        Ok(())
    }

    #[inline]
    pub(super) fn finish_send(&mut self, id: u32, outcome: Outcome) {
        let send = &self.sends[id as usize];
        let never_matched = matches!(
            send.stage,
            Stage::AwaitingMatch { .. } | Stage::AwaitingCancelAck
        );
        let outcome = match outcome {
            Outcome::Failed if send.is_cancelling && never_matched => Outcome::Cancelled,
            _ => outcome,
        };
        if send.is_offered {
            return self.await_release(id, outcome);
        }
        let send = self.sends.remove(id as usize);
        self.peer(send.peer).requests -= 1;
        if self.is_closing {
            self.renew_close(send.peer);
        }
        if let Some(request) = send.request {
            self.client.sent(request, outcome);
        }
    }
}
