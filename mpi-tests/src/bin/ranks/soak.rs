//! Random traffic, checked against MPI's rules: `soak seconds=S seed=N threads=T`.
//!
//! Every rank draws the same plan for a round. Receivers then choose receives at random, wildcards
//! included, and each must get the oldest message of its sender that it accepts. Meanwhile ranks
//! sleep, compute, stop and share cores at random.

use std::collections::VecDeque;
use std::time::Instant;

use fastrand::Rng;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use mpi::{Rank, Tag, ffi};

use crate::absence;
use crate::channel::{ANY_SOURCE, ANY_TAG, Channel, Mode, errors_return};
use crate::payload::{Layout, Payload};
use crate::request::Request;
use crate::session::{argument, on_threads, rank, ranks, world};

cases![soak];

/// Few, so that most receives have several messages to choose from.
const SHARED_TAGS: [Tag; 4] = [0, 1, 1 << 24, Tag::MAX];

fn soak() {
    struct Comms(Vec<SimpleCommunicator>);
    // SAFETY: with more than one of them, MPI runs at MPI_THREAD_MULTIPLE.
    unsafe impl Sync for Comms {}

    let threads = argument("threads", 0);
    let comms = &Comms((0..threads.max(1)).map(|_| world().duplicate()).collect());
    let run = move |thread: usize| {
        let Comms(comms) = comms;
        run_rounds(
            &comms[thread],
            argument("seed", 1u64) ^ ((thread as u64) << 48),
        );
    };
    match threads {
        0 => run(0),
        _ => on_threads(threads, run),
    }
}

fn run_rounds(comm: &SimpleCommunicator, seed: u64) {
    let _handled = errors_return(comm);
    let (mut shared, start) = (Rng::with_seed(seed), Instant::now());
    let (mut rounds, mut messages, mut is_over) = (0, 0, false);
    while !is_over {
        let plan = draw_plan(&mut shared);
        let own = Rng::with_seed(shared.u64(..) ^ rank() as u64);
        let round = Round {
            comm,
            random: own,
            due: Vec::new(),
            posted: VecDeque::new(),
        };
        round.run(&plan);
        (rounds, messages) = (rounds + 1, messages + plan.len());
        // This also keeps the next round's messages from this round's wildcards.
        let is_late = start.elapsed().as_secs_f64() > argument("seconds", 1.0);
        comm.all_reduce_into(&is_late, &mut is_over, SystemOperation::logical_or());
    }
    if rank() == 0 {
        println!("checked {messages} messages in {rounds} rounds");
    }
}

#[derive(Clone, Copy, Debug)]
struct Message {
    index: usize,
    from: Rank,
    to: Rank,
    tag: Tag,
    bytes: usize,
    seed: u64,
    mode: Mode,
    manner: Manner,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    Immediate,
    Cancelled,
    /// It has a tag of its own and its receive is posted first, so that it cannot deadlock.
    Blocking,
}

fn draw_plan(random: &mut Rng) -> Vec<Message> {
    // Rounds range from a few huge messages to enough tiny ones to fill any ring.
    let (most, largest_power) = [(6, 23), (40, 19), (200, 14), (1000, 8)][random.usize(..4)];
    let draw = |index| {
        let manner = match random.u8(..10) {
            0 => Manner::Cancelled,
            1 => Manner::Blocking,
            _ => Manner::Immediate,
        };
        let power = 1usize << random.u32(..=largest_power);
        let near_power = (power + random.usize(..130)).saturating_sub(65);
        Message {
            index,
            from: random.i32(0..ranks()),
            to: random.i32(0..ranks()),
            tag: match manner {
                Manner::Blocking => 2 + index as Tag,
                _ => SHARED_TAGS[random.usize(..SHARED_TAGS.len())],
            },
            bytes: if random.bool() {
                near_power
            } else {
                random.usize(..=power)
            },
            seed: random.u64(..),
            mode: [Mode::Synchronous, Mode::Buffered, Mode::Standard][random.usize(..6).min(2)],
            manner,
        }
    };
    (0..most).map(draw).collect()
}

#[derive(Clone, Copy, Debug)]
struct Filter {
    source: Rank,
    tag: Tag,
}

impl Filter {
    fn accepts(self, message: &Message) -> bool {
        [ANY_SOURCE, message.from].contains(&self.source)
            && [ANY_TAG, message.tag].contains(&self.tag)
    }
}

struct Receive {
    filter: Filter,
    room: usize,
    request: Request,
    may_cancel: bool,
}

/// One rank's part in one round.
struct Round<'a> {
    comm: &'a SimpleCommunicator,
    random: Rng,
    /// Messages for this rank that no checked receive has taken, in the order sent.
    due: Vec<Message>,
    /// Oldest first, which is the order in which they have their pick.
    posted: VecDeque<Receive>,
}

impl Round<'_> {
    fn run(mut self, plan: &[Message]) {
        self.due
            .extend(plan.iter().filter(|message| message.to == rank()));
        for message in self.due.clone() {
            if message.manner == Manner::Blocking {
                self.post(Filter {
                    source: message.from,
                    tag: message.tag,
                });
            }
        }
        // These race with the sends and their cancels.
        self.post_some();
        let (mut sends, withdrawn) = self.send(plan);
        self.due.retain(|message| !withdrawn[message.index]);
        while !self.due.is_empty() || !self.posted.is_empty() {
            absence::now_and_then(&mut self.random);
            match self.posted.pop_front() {
                Some(receive) => self.settle(receive),
                None if self.random.u8(..4) == 0 => self.probe(),
                None => self.post_some(),
            }
        }
        sends.iter_mut().for_each(Request::finish);
    }

    /// Returns this rank's unfinished sends, and which of the plan's messages any rank withdrew.
    fn send(&mut self, plan: &[Message]) -> (Vec<Request>, Vec<bool>) {
        let (mut sends, mut cancelled) = (Vec::new(), Vec::new());
        for message in plan.iter().filter(|message| message.from == rank()) {
            let channel = Channel::on(self.comm, message.to, message.tag);
            let payload = Payload::filled(self.layout(), message.bytes, message.seed);
            absence::now_and_then(&mut self.random);
            match message.manner {
                Manner::Blocking => assert_eq!(channel.send_as(message.mode, payload), 0),
                Manner::Immediate => sends.push(channel.start_as(message.mode, payload)),
                Manner::Cancelled => {
                    let mut request = channel.start_as(message.mode, payload);
                    let is_prompt = self.random.bool();
                    if is_prompt {
                        request.cancel();
                    }
                    cancelled.push((message.index, request, is_prompt));
                }
            }
        }
        let (mut own, mut all) = (vec![false; plan.len()], vec![false; plan.len()]);
        for (index, mut request, is_prompt) in cancelled {
            if !is_prompt {
                request.cancel();
            }
            let status = request.wait();
            assert_eq!(status.error, 0);
            own[index] = status.cancelled;
        }
        (self.comm).all_reduce_into(&own[..], &mut all[..], SystemOperation::logical_or());
        (sends, all)
    }

    fn post_some(&mut self) {
        for _ in 0..self.random.usize(..=self.due.len()) {
            let filter = self.draw_filter();
            self.post(filter);
        }
    }

    fn post(&mut self, filter: Filter) {
        let accepted = self.due.iter().filter(|message| filter.accepts(message));
        let enough = accepted.map(|message| message.bytes).max().unwrap_or(0);
        let room = if self.random.u8(..16) == 0 {
            enough / 3
        } else {
            enough
        };
        let payload = Payload::blank(self.layout(), room);
        let request = Channel::on(self.comm, filter.source, filter.tag).post_into(payload);
        let may_cancel = self.random.u8(..8) == 0;
        self.posted.push_back(Receive {
            filter,
            room,
            request,
            may_cancel,
        });
    }

    /// With nothing posted, a probe and the receive after it must agree.
    fn probe(&mut self) {
        let filter = self.draw_filter();
        let channel = Channel::on(self.comm, filter.source, filter.tag);
        let seen = channel.probe();
        let message = self.take_oldest(filter, seen.source);
        assert_eq!(
            (seen.tag, seen.bytes),
            (message.tag, message.bytes),
            "{message:?}"
        );
        let channel = Channel::on(self.comm, seen.source, filter.tag);
        let mut payload = Payload::blank(self.layout(), message.bytes);
        if self.random.bool() {
            let (_, receive) = channel.claim();
            receive(payload).expect(message.bytes, message.seed);
        } else {
            let status = channel.receive_into(&mut payload);
            status.assert_delivered(&payload, message.bytes, message.seed);
        }
    }

    fn settle(&mut self, receive: Receive) {
        let Receive {
            filter,
            room,
            mut request,
            may_cancel,
        } = receive;
        let is_hopeless = !self.due.iter().any(|message| filter.accepts(message));
        if is_hopeless || may_cancel {
            request.cancel();
        }
        let status = request.wait();
        if status.cancelled {
            assert!(is_hopeless || may_cancel);
            return request.payload.assert_holds(0, 0);
        }
        let message = self.take_oldest(filter, status.source);
        let error = if message.bytes > room {
            ffi::MPI_ERR_TRUNCATE as i32
        } else {
            0
        };
        let due = (error, message.tag, message.bytes.min(room));
        assert_eq!(
            (status.error, status.tag, status.bytes),
            due,
            "{filter:?}, {message:?}"
        );
        request.payload.assert_holds(status.bytes, message.seed);
    }

    fn take_oldest(&mut self, filter: Filter, source: Rank) -> Message {
        let fits = |message: &Message| message.from == source && filter.accepts(message);
        match self.due.iter().position(fits) {
            Some(position) => self.due.remove(position),
            None => panic!("{filter:?} got a message that rank {source} never sent, or withdrew"),
        }
    }

    /// One that some due message passes.
    fn draw_filter(&mut self) -> Filter {
        let message = self.due[self.random.usize(..self.due.len())];
        let source = if self.random.u8(..3) == 0 {
            ANY_SOURCE
        } else {
            message.from
        };
        let tag = if self.random.u8(..3) == 0 {
            ANY_TAG
        } else {
            message.tag
        };
        Filter { source, tag }
    }

    fn layout(&mut self) -> Layout {
        let index = self.random.usize(..2 * Layout::ALL.len());
        *Layout::ALL.get(index).unwrap_or(&Layout::Plain)
    }
}
