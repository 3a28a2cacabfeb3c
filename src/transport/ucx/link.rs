//! One peer's endpoint, and the requests under way on it.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use super::bell::Bell;
use super::library::sys;
use super::request::{Failure, Registration, Started, outcome};
use super::worker::{Announcement, Endpoint, EndpointId, Worker};
use crate::transport::network::{Chunk, Events, Refusal, Sent, Token};
use crate::transport::{Fault, WorkerId};

/// How many chunks may be on their way to one peer. Each keeps its buffer pinned.
const MOST_CHUNKS: usize = 16;

/// UCX may read a message's header as late as its data, so it has a place of its own.
type Header = Box<[[u8; 8]; 2]>;

/// The endpoint for one peer, and its requests.
pub struct UcxLink {
    /// This process, as its offers name it.
    sender: WorkerId,
    address: Box<[u8]>,
    state: State,
    pub is_tcp: bool,
    /// Whether anything is known to have got through.
    pub was_reached: bool,
    /// Whether the fabric counts it among those with work under way.
    pub is_counted: bool,
    /// Oldest first.
    packets: VecDeque<Packet>,
    sends: Vec<Rendezvous>,
    receives: Vec<(Token, Started)>,
    /// What UCX may still point into, though its requests were given up.
    remains: Vec<(Vec<u8>, Header)>,
    /// Last, so that the requests that would ring it are freed first.
    pub bell: Rc<Bell>,
}

struct Packet {
    token: Token,
    started: Started,
    buffer: Vec<u8>,
}

/// A chunk or an offer that is being sent.
struct Rendezvous {
    token: Token,
    started: Started,
    header: Header,
    is_offer: bool,
}

enum State {
    /// The endpoint is made on first use.
    Unused,
    Open(Endpoint),
    /// The request of a forced close. Until it ends, the adapter may still use our buffers.
    Closing(Started),
    Closed,
}

impl UcxLink {
    pub fn new(sender: WorkerId, address: &[u8], is_tcp: bool, bell: Rc<Bell>) -> Self {
        Self {
            sender,
            address: address.into(),
            state: State::Unused,
            was_reached: false,
            is_tcp,
            is_counted: false,
            packets: VecDeque::new(),
            sends: Vec::new(),
            receives: Vec::new(),
            remains: Vec::new(),
            bell,
        }
    }

    pub fn uses(&self, id: EndpointId) -> bool {
        matches!(&self.state, State::Open(endpoint) if endpoint.id() == id)
    }

    /// Starts to connect, unless that has been done.
    #[inline]
    pub fn open(&mut self, worker: &Worker) -> Result<&Endpoint, Fault> {
        if let State::Unused = self.state {
            let endpoint = worker.endpoint(&self.address);
            self.state = State::Open(endpoint.map_err(|failure| self.explain(worker, failure))?);
        }
        match &self.state {
            State::Open(endpoint) => Ok(endpoint),
            _ => Err(self.explain(worker, sys::UCS_ERR_NOT_CONNECTED)),
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closing(_) | State::Closed)
    }

    /// Whether UCX has let go of all that the link holds, for good.
    pub fn is_spent(&self) -> bool {
        let is_idle = !self.is_busy() && !self.is_counted && self.remains.is_empty();
        is_idle && matches!(self.state, State::Closed)
    }

    /// Over TCP nothing is injected, as packets are shared and must be proved sent.
    #[inline(always)]
    pub fn injector(&self) -> Option<&Endpoint> {
        match &self.state {
            State::Open(endpoint) if !self.is_tcp => Some(endpoint),
            _ => None,
        }
    }

    #[inline]
    pub fn send(
        &mut self,
        worker: &Worker,
        buffer: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Fault> {
        let bell = Rc::clone(&self.bell);
        // SAFETY: the bytes are on the heap. Unless the send is over, they go to a `Packet`, which
        // frees them only once the request has ended or the worker is gone. The link keeps its
        // bell longer than its requests.
        match unsafe { self.open(worker)?.send_packet(&buffer[..len], &bell) } {
            Ok(None) => {
                self.was_reached = true;
                Ok(Sent::Done)
            }
            Err(failure) => Err(self.explain(worker, failure)),
            started => {
                let buffer = mem::take(buffer);
                self.packets.push_back(Packet {
                    token,
                    started,
                    buffer,
                });
                Ok(Sent::Pending)
            }
        }
    }

    pub fn send_chunk(
        &mut self,
        worker: &Worker,
        chunk: Chunk,
        is_offer: bool,
    ) -> Result<(), Refusal> {
        if !is_offer && self.sends.iter().filter(|it| !it.is_offer).count() >= MOST_CHUNKS {
            return Err(Refusal::Again);
        }
        let (bell, sender) = (Rc::clone(&self.bell), self.sender);
        let endpoint = self.open(worker).map_err(Refusal::Failed)?;
        let memory = worker.register(chunk.region)?;
        let header = Box::new([chunk.tag, sender.0].map(u64::to_le_bytes));
        let words = &header[..1 + usize::from(is_offer)];
        // SAFETY: the header stays in `sends`, or in `remains`, for as long as the request. The
        // link keeps its bell longer.
        let started = unsafe { endpoint.send_chunk(words.as_flattened(), memory, &bell) };
        self.sends.push(Rendezvous {
            token: chunk.token,
            started,
            header,
            is_offer,
        });
        Ok(())
    }

    pub fn receive(&mut self, worker: &Worker, offer: &mut Announcement, posted: Posted) {
        // SAFETY: the link keeps its bell longer than its requests.
        let started = unsafe { worker.accept(offer, posted.memory, &self.bell) };
        self.receives.push((posted.token, started));
    }

    /// Reports what has ended, and returns whether anything had.
    pub fn visit(&mut self, worker: &Worker, events: &mut impl Events) -> bool {
        let mut ended = Vec::new();
        self.bell.reset();
        while let Some(outcome) = (self.packets.front()).and_then(|packet| outcome(&packet.started))
            && let Some(Packet { token, buffer, .. }) = self.packets.pop_front()
        {
            events.recycle(buffer);
            ended.push((token, outcome));
        }
        self.sends.retain(|send| {
            let outcome = outcome(&send.started);
            ended.extend(outcome.map(|outcome| (send.token, outcome)));
            outcome.is_none()
        });
        self.receives.retain(|&(token, ref started)| {
            let outcome = outcome(started);
            ended.extend(outcome.map(|outcome| (token, outcome)));
            outcome.is_none()
        });
        match &self.state {
            State::Closing(close) if outcome(close).is_some() => self.give_up(&mut ended),
            State::Closing(_) => self.bell.ring(),
            _ => {}
        }
        for &(token, outcome) in &ended {
            self.was_reached |= outcome.is_ok() || events.has_reached(token.peer());
            let outcome = outcome.map_err(|failure| self.explain(worker, failure));
            events.completed(token, outcome);
        }
        !ended.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        let has_sends = !self.packets.is_empty() || !self.sends.is_empty();
        let is_closing = matches!(self.state, State::Closing(_));
        has_sends || is_closing || !self.receives.is_empty()
    }

    /// The request ends when the peer has all that was sent. `None` without a connection.
    pub fn flush(&self) -> Option<Started> {
        match &self.state {
            State::Open(endpoint) => Some(endpoint.flush()),
            _ => None,
        }
    }

    /// Closes the endpoint by force. Later visits end its requests.
    pub fn disconnect(&mut self) {
        self.state = match mem::replace(&mut self.state, State::Closed) {
            State::Open(endpoint) => State::Closing(endpoint.close()),
            State::Closing(close) => State::Closing(close),
            State::Unused | State::Closed => State::Closing(Ok(None)),
        };
    }

    /// UCX forgets some steps of a rendezvous when their endpoint closes, and never ends them.
    pub fn give_up(&mut self, ended: &mut Vec<Ended>) {
        self.state = State::Closed;
        let mut tokens = Vec::new();
        for packet in self.packets.drain(..) {
            tokens.push(packet.token);
            self.remains.push((packet.buffer, Header::default()));
        }
        for Rendezvous { token, header, .. } in self.sends.drain(..) {
            tokens.push(token);
            self.remains.push((Vec::new(), header));
        }
        tokens.extend(self.receives.drain(..).map(|(token, _)| token));
        let cancelled = |token| (token, Err(sys::UCS_ERR_CANCELED));
        ended.extend(tokens.into_iter().map(cancelled));
    }

    #[cold]
    pub fn explain(&self, worker: &Worker, failure: Failure) -> Fault {
        let why = worker.explain(failure);
        match self.was_reached {
            true => Fault::new(
                format!("it died or its UCX connection broke ({why})"),
                "see whether its process has ended, and check the network",
            ),
            false => Fault::new(
                format!("UCX could not reach it ({why})"),
                "check that it is running and within its ulimit -n, \
                 and set UCX_NET_DEVICES to a device that joins both hosts",
            ),
        }
    }
}

pub type Ended = (Token, Result<(), Failure>);

/// A chunk that waits for its sender's offer. UCX knows nothing of it yet.
pub struct Posted {
    pub token: Token,
    pub memory: Registration,
}
