//! The simulated messages. A long one stays in its sender's buffer until it is matched, and any
//! one is in flight until the scheduler delivers it.

use std::cell::RefCell;
use std::collections::VecDeque;

use slab::Slab;
use tagmq::internals::coll::{Arrival, Failure, Mail, Span, TAG_MARK, Ticket};

pub fn bytes<'a>(span: Span) -> &'a mut [u8] {
    // SAFETY: the algorithms hand out only spans that are valid while they wait for us.
    unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) }
}

pub fn span(bytes: &mut [u8]) -> Span {
    // SAFETY: the tests keep their buffers until their calls have ended.
    unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }
}

enum Body {
    Copied(Vec<u8>),
    Held(Span, Ticket),
}

struct Message {
    context: u32,
    source: usize,
    tag: u64,
    body: Body,
}

impl Message {
    fn bytes(&self) -> &[u8] {
        match self.body {
            Body::Copied(ref copy) => copy,
            Body::Held(span, _) => bytes(span),
        }
    }

    fn arrival(&self) -> Arrival {
        Arrival {
            tag: self.tag as u32,
            len: self.bytes().len(),
        }
    }
}

#[derive(Clone, Copy)]
struct Pattern {
    context: u32,
    source: Option<usize>,
    tag: u64,
    mask: u64,
}

impl Pattern {
    fn accepts(self, message: &Message) -> bool {
        message.context == self.context
            && self.source.is_none_or(|source| source == message.source)
            && (message.tag ^ self.tag) & self.mask == 0
    }
}

#[derive(Default)]
struct Inbox {
    flying: VecDeque<Message>,
    unexpected: VecDeque<Message>,
    posted: VecDeque<(Pattern, Span, Ticket)>,
}

/// What one host has sent to others, and received from them.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub messages: [usize; 2],
    pub bytes: [usize; 2],
}

#[derive(Default)]
pub struct Network {
    inboxes: Vec<Inbox>,
    endings: Slab<Option<Result<Arrival, Failure>>>,
    host_of: Vec<usize>,
    pub longest_eager: usize,
    pub loads: Vec<Load>,
    /// Those between the members of one host.
    pub local_messages: usize,
    /// Rises with every send, delivery and match.
    pub events: usize,
}

impl Network {
    pub fn new(host_of: &[usize]) -> Self {
        Self {
            inboxes: Vec::from_iter(host_of.iter().map(|_| Inbox::default())),
            host_of: host_of.to_vec(),
            loads: vec![Load::default(); host_of.iter().max().unwrap() + 1],
            longest_eager: 256,
            ..Self::default()
        }
    }

    /// Returns whether anything was in flight to that process.
    pub fn deliver_one(&mut self, to: usize) -> bool {
        let inbox = &mut self.inboxes[to];
        let Some(message) = inbox.flying.pop_front() else {
            return false;
        };
        self.events += 1;
        match inbox.posted.iter().position(|it| it.0.accepts(&message)) {
            Some(at) => {
                let (_, room, ticket) = inbox.posted.remove(at).unwrap();
                self.join(&message, room, ticket);
            }
            None => inbox.unexpected.push_back(message),
        }
        true
    }

    fn join(&mut self, message: &Message, room: Span, ticket: Ticket) {
        let len = room.len().min(message.bytes().len());
        bytes(room)[..len].copy_from_slice(&message.bytes()[..len]);
        self.endings[ticket.0] = Some(Ok(message.arrival()));
        if let Body::Held(_, send) = message.body {
            self.endings[send.0] = Some(Ok(Arrival::default()));
        }
        self.events += 1;
    }

    pub fn forget_all_but_notices(&mut self) {
        for inbox in &mut self.inboxes {
            inbox.unexpected.retain(|it| it.tag >> 56 == 0xFF);
        }
    }

    pub fn has_transfers(&self) -> bool {
        !self.endings.is_empty()
    }

    pub fn has_messages(&self) -> bool {
        (self.inboxes.iter()).any(|it| it.flying.len() + it.unexpected.len() > 0)
    }
}

/// One process's end of a communicator.
pub struct Port<'a> {
    pub network: &'a RefCell<Network>,
    pub context: u32,
    pub rank: usize,
    pub processes: &'a [usize],
}

impl Port<'_> {
    fn pattern(&self, source: Option<usize>, tag: u64, mask: u64) -> Pattern {
        Pattern {
            context: self.context,
            source,
            tag,
            mask,
        }
    }
}

impl Mail for Port<'_> {
    fn send(&self, to: usize, tag: u64, data: Span) -> Option<Ticket> {
        assert!(tag & TAG_MARK == TAG_MARK && to != self.rank);
        let network = &mut *self.network.borrow_mut();
        let hosts = [self.rank, to].map(|rank| network.host_of[self.processes[rank]]);
        network.local_messages += usize::from(hosts[0] == hosts[1]);
        for way in (0..2).filter(|_| hosts[0] != hosts[1]) {
            network.loads[hosts[way]].messages[way] += 1;
            network.loads[hosts[way]].bytes[way] += data.len();
        }
        let is_held = data.len() > network.longest_eager;
        let ticket = is_held.then(|| Ticket(network.endings.insert(None)));
        network.events += 1;
        let message = Message {
            context: self.context,
            source: self.rank,
            tag,
            body: ticket.map_or_else(
                || Body::Copied(bytes(data).into()),
                |it| Body::Held(data, it),
            ),
        };
        network.inboxes[self.processes[to]]
            .flying
            .push_back(message);
        ticket
    }

    fn receive(&self, from: Option<usize>, tag: u64, mask: u64, room: Span) -> Ticket {
        let (network, pattern) = (
            &mut *self.network.borrow_mut(),
            self.pattern(from, tag, mask),
        );
        let ticket = Ticket(network.endings.insert(None));
        let inbox = &mut network.inboxes[self.processes[self.rank]];
        match inbox.unexpected.iter().position(|it| pattern.accepts(it)) {
            Some(at) => {
                let message = inbox.unexpected.remove(at).unwrap();
                network.join(&message, room, ticket);
            }
            None => inbox.posted.push_back((pattern, room, ticket)),
        }
        ticket
    }

    fn probe(&self, from: Option<usize>, tag: u64, mask: u64) -> Option<Arrival> {
        let (network, pattern) = (self.network.borrow(), self.pattern(from, tag, mask));
        let unexpected = &network.inboxes[self.processes[self.rank]].unexpected;
        (unexpected.iter().find(|it| pattern.accepts(it))).map(Message::arrival)
    }

    fn test(&self, ticket: Ticket) -> Option<Result<Arrival, Failure>> {
        let endings = &mut self.network.borrow_mut().endings;
        endings[ticket.0].and_then(|_| endings.remove(ticket.0))
    }

    fn cancel(&self, ticket: Ticket) {
        let network = &mut *self.network.borrow_mut();
        let stays = |it: &Message| !matches!(it.body, Body::Held(_, send) if send == ticket);
        for inbox in &mut network.inboxes {
            inbox.posted.retain(|it| it.2 != ticket);
            inbox.flying.retain(stays);
            inbox.unexpected.retain(stays);
        }
        network.endings[ticket.0].get_or_insert(Err(Failure::Death));
    }
}
