//! One peer's endpoint, and the requests under way on it.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use super::bell::Bell;
use super::library::sys;
use super::request::{Failure, Registration, Started, outcome};
use super::unread::Unread;
use super::worker::{Announcement, Endpoint, EndpointId, Worker};
use crate::transport::network::{Chunk, Events, Refusal, Sent, Token};
use crate::transport::{Fault, WorkerId};

/// How many chunks may be on their way to one peer. Each keeps its buffer pinned.
const MOST_CHUNKS: usize = 16;

/// UCX may read a message's header as late as its data, so it has a place of its own.
type Header = Box<[[u8; 8]; 3]>;

/// The endpoint for one peer, and its requests.
pub struct UcxLink {
    /// This process, as receipts name it.
    sender: WorkerId,
    address: Box<[u8]>,
    state: State,
    /// Whether a packet has ever been handed to the connection.
    was_reached: bool,
    /// `None` unless the connection is TCP.
    pub unread: Option<Unread>,
    /// Whether the fabric counts it among those with work under way.
    pub is_counted: bool,
    header: Header,
    /// Oldest first.
    packets: VecDeque<Packet>,
    sends: Vec<Rendezvous>,
    receives: Vec<(Token, Started)>,
    /// Sends that UCX calls complete, but of which it may still hold a part.
    unproven: Vec<Token>,
    /// The empty message that follows such sends, and their tokens.
    proof: Option<(Packet, Vec<Token>)>,
    /// What UCX may still point into, though its requests were given up.
    remains: Vec<(Vec<u8>, Header)>,
    /// Last, so that the requests that would ring it are freed first.
    pub bell: Rc<Bell>,
}

struct Packet {
    token: Option<Token>,
    started: Started,
    buffer: Vec<u8>,
    header: Header,
}

/// A chunk or an offer that is being sent.
struct Rendezvous {
    token: Token,
    started: Started,
    header: Header,
    len: usize,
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
            unread: is_tcp.then(Unread::default),
            is_counted: false,
            header: Header::default(),
            packets: VecDeque::new(),
            sends: Vec::new(),
            receives: Vec::new(),
            unproven: Vec::new(),
            proof: None,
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

    pub fn note_reached(&mut self) {
        self.was_reached = true;
    }

    /// Over TCP nothing is injected, as packets are shared and carry receipts.
    #[inline(always)]
    pub fn injector(&self) -> Option<&Endpoint> {
        match &self.state {
            State::Open(endpoint) if self.unread.is_none() => Some(endpoint),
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
        if let Some(packet) = self.start_packet(worker, buffer, len, Some(token))? {
            self.packets.push_back(packet);
        } else if self.has_room() {
            return Ok(Sent::Done);
        } else {
            self.unproven.push(token);
        }
        Ok(Sent::Pending)
    }

    /// Returns the packet, which takes the buffer, unless UCX is done with it already.
    #[inline]
    fn start_packet(
        &mut self,
        worker: &Worker,
        buffer: &mut Vec<u8>,
        len: usize,
        token: Option<Token>,
    ) -> Result<Option<Packet>, Fault> {
        let mut header: *const [u8] = &[];
        if let Some(unread) = &mut self.unread {
            unread.add(len);
            *self.header = unread.receipt(self.sender).encode();
            header = self.header.as_flattened();
        }
        let bell = Rc::clone(&self.bell);
        // SAFETY: the header and the bytes are on the heap. Unless the send is over, both go to a
        // `Packet`, which frees them only once the request has ended or the worker is gone. The
        // link keeps its bell longer than its requests.
        match unsafe {
            self.open(worker)?
                .send_packet(&*header, &buffer[..len], &bell)
        } {
            Ok(None) => {
                self.was_reached = true;
                Ok(None)
            }
            Err(failure) => Err(self.explain(worker, failure)),
            started => Ok(Some(Packet {
                token,
                started,
                buffer: mem::take(buffer),
                header: mem::take(&mut self.header),
            })),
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
        let header = Box::new([chunk.tag, sender.0, 0].map(u64::to_le_bytes));
        let words = &header[..1 + usize::from(is_offer)];
        // SAFETY: the header stays in `sends`, or in `remains`, for as long as the request. The
        // link keeps its bell longer.
        let started = unsafe { endpoint.send_chunk(words.as_flattened(), memory, &bell) };
        self.sends.push(Rendezvous {
            token: chunk.token,
            started,
            header,
            len: chunk.region.size(),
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
            self.was_reached |= outcome.is_ok();
            match outcome {
                Ok(()) => self.unproven.extend(token),
                Err(failure) => ended.extend(token.map(|token| (token, Err(failure)))),
            }
        }
        self.sends.retain(
            |&Rendezvous {
                 token,
                 ref started,
                 len,
                 ..
             }| {
                match outcome(started) {
                    Some(Ok(())) => {
                        self.unread.iter_mut().for_each(|unread| unread.add(len));
                        self.unproven.push(token);
                    }
                    Some(failed) => ended.push((token, failed)),
                    None => return true,
                }
                false
            },
        );
        self.receives.retain(|&(token, ref started)| {
            let outcome = outcome(started);
            ended.extend(outcome.map(|outcome| (token, outcome)));
            outcome.is_none()
        });
        self.prove(worker, &mut ended);
        match &self.state {
            State::Closing(close) if outcome(close).is_some() => self.give_up(&mut ended),
            State::Closing(_) => self.bell.ring(),
            _ => {}
        }
        for &(token, outcome) in &ended {
            let outcome = outcome.map_err(|failure| self.explain(worker, failure));
            events.completed(token, outcome);
        }
        !ended.is_empty()
    }

    fn prove(&mut self, worker: &Worker, ended: &mut Vec<Ended>) {
        if let Some(outcome) = (self.proof.as_ref()).and_then(|proof| outcome(&proof.0.started))
            && let Some((_, tokens)) = self.proof.take()
        {
            ended.extend(tokens.into_iter().map(|token| (token, outcome)));
        }
        if self.unproven.is_empty() || self.proof.is_some() {
            return;
        }
        let proof = match self.has_room() {
            true => Ok(None),
            false => self.start_packet(worker, &mut Vec::new(), 0, None),
        };
        let outcome = match proof {
            Ok(Some(packet)) => return self.proof = Some((packet, mem::take(&mut self.unproven))),
            Ok(None) => Ok(()),
            Err(_) => Err(sys::UCS_ERR_CONNECTION_RESET),
        };
        ended.extend(self.unproven.drain(..).map(|token| (token, outcome)));
    }

    /// Whether the device has certainly taken all of what UCX calls sent.
    #[inline]
    fn has_room(&self) -> bool {
        (self.unread.as_ref()).is_none_or(|unread| unread.is_little() && self.sends.is_empty())
    }

    pub fn is_busy(&self) -> bool {
        let has_sends = !self.packets.is_empty() || !self.sends.is_empty();
        let has_unproven = !self.unproven.is_empty() || self.proof.is_some();
        let is_closing = matches!(self.state, State::Closing(_));
        has_sends || has_unproven || is_closing || !self.receives.is_empty()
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
        let mut tokens = mem::take(&mut self.unproven);
        let (proof, unproven) = self.proof.take().unzip();
        tokens.extend(unproven.into_iter().flatten());
        for packet in self.packets.drain(..).chain(proof) {
            tokens.extend(packet.token);
            self.remains.push((packet.buffer, packet.header));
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
