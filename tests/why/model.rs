//! A job made of plain lists, with a real agent in each rank. Everything takes a random time to
//! arrive, in order only on its own link.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use tagmq::internals::stack::Call;
use tagmq::internals::why::{
    Absence, Action, Activity, Agent, Comm, Finding, Hold, Host, Idle, Link, Message, Need, Party,
    Policy, Rank, RankState, Sequel, Survey, Until, Wait,
};

use crate::program::{Request, Step, Time};

pub const TICK: Time = 50;

pub struct Job {
    pub now: Time,
    pub ranks: Vec<Process>,
    pub agents: Vec<Agent>,
    /// The longest that a message, and a note, may take.
    pub delays: (Time, Time),
    /// When any program last moved, or any message.
    pub last_change: Time,
    pub notes_sent: usize,
    rng: Rng,
    posts: BTreeSet<i32>,
    /// By sender, receiver and whether they are notes.
    wires: BTreeMap<(Rank, Rank, bool), VecDeque<(Time, Packet)>>,
}

enum Packet {
    Message(Arrival),
    Matched(u32),
    Note(Vec<u8>),
}

#[derive(Clone, Copy)]
struct Arrival {
    from: Rank,
    tag: i32,
    /// The sender's request, if that waits for the match.
    held: Option<u32>,
}

#[derive(Default)]
pub struct Process {
    rank: Rank,
    size: Rank,
    program: Vec<Step>,
    /// How many steps it has finished.
    pub done: usize,
    pub stopped: std::ops::Range<Time>,
    /// Its helper still answers meanwhile.
    pub descheduled: std::ops::Range<Time>,
    pub reports: Vec<(Survey, Finding)>,
    pub sequels: Vec<Sequel>,
    /// How many times its stack has been looked at.
    pub walks: usize,
    /// Its stamp when that was last done.
    walked: Option<u64>,
    /// When the current step began, and its requests.
    current: Option<(Time, Vec<u32>)>,
    last_id: u32,
    pending: BTreeMap<u32, Request>,
    /// The receives of relays, each with what follows it.
    relays: Vec<(u32, Request)>,
    threads: Vec<(Time, Request)>,
    unexpected: Vec<Arrival>,
    links: BTreeMap<Rank, Link>,
    changes: u64,
    outbox: Vec<(Rank, Packet)>,
}

impl Job {
    pub fn new(programs: Vec<Vec<Step>>, policy: Policy, rng: Rng) -> Self {
        let size = programs.len() as Rank;
        let ranks = (0..).zip(programs).map(|(rank, program)| Process {
            rank,
            size,
            program,
            ..Process::default()
        });
        Self {
            now: 0,
            ranks: ranks.collect(),
            agents: Vec::from_iter((0..size).map(|rank| Agent::new(rank, size, policy.clone()))),
            delays: (0, 0),
            last_change: 0,
            notes_sent: 0,
            rng,
            posts: BTreeSet::new(),
            wires: BTreeMap::new(),
        }
    }

    pub fn ask(&mut self, rank: usize) {
        self.agents[rank].ask(Duration::from_millis(self.now), &mut self.ranks[rank]);
    }

    pub fn has_ended(&self) -> bool {
        self.ranks.iter().all(|rank| rank.step().is_none())
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        let (now, time) = (self.now, Duration::from_millis(self.now));
        self.wires.retain(|_, wire| !wire.is_empty());
        for (&(from, to, is_note), wire) in &mut self.wires {
            let (rank, agent) = (&mut self.ranks[to as usize], &mut self.agents[to as usize]);
            if !is_note {
                self.last_change = now;
            }
            while !rank.stopped.contains(&now) && wire.front().is_some_and(|(at, _)| *at <= now) {
                match wire.pop_front().unwrap().1 {
                    Packet::Message(arrival) => rank.arrive(arrival),
                    Packet::Matched(id) => rank.complete(id),
                    Packet::Note(note) => agent.on_note(time, from, &note, rank),
                }
            }
        }
        for (rank, agent) in self.ranks.iter_mut().zip(&mut self.agents) {
            if rank.stopped.contains(&now) {
                self.last_change = now;
                continue;
            }
            // The helper may answer before the program's thread has seen what arrived.
            agent.advance(time, rank);
            let before = rank.changes;
            let is_away = rank.descheduled.contains(&now);
            let idle = if is_away {
                None
            } else {
                rank.run(now, &mut self.posts)
            };
            if idle.is_some() && agent.wants_stack(time) && rank.walked != Some(rank.changes) {
                (rank.walked, rank.walks) = (Some(rank.changes), rank.walks + 1);
            }
            let is_timed = matches!(rank.step(), Some(Step::Compute(_) | Step::Poll(..)));
            if rank.changes != before || is_timed || is_away || !rank.threads.is_empty() {
                self.last_change = now;
            }
            for _ in 0..if agent.wants_turns() { 8 } else { 1 } {
                idle.inspect(|&idle| agent.on_idle(time, idle, rank));
            }
            agent.advance(time, rank);
            for (to, packet) in rank.outbox.drain(..) {
                let is_note = matches!(packet, Packet::Note(_));
                let longest = if is_note {
                    self.delays.1
                } else {
                    self.delays.0
                };
                let delay = if self.rng.u8(..3) == 0 {
                    self.rng.u64(..=longest)
                } else {
                    0
                };
                self.notes_sent += usize::from(is_note);
                let wire = self.wires.entry((rank.rank, to, is_note)).or_default();
                wire.push_back((now + delay, packet));
            }
        }
    }
}

impl Process {
    fn step(&self) -> Option<&Step> {
        self.program.get(self.done)
    }

    fn is_seen_to_spin(&self) -> bool {
        self.walked == Some(self.changes)
    }

    fn run(&mut self, now: Time, posts: &mut BTreeSet<i32>) -> Option<Idle> {
        for (after, request) in std::mem::take(&mut self.threads) {
            match after <= now {
                true => _ = self.start(request),
                false => self.threads.push((after, request)),
            }
        }
        loop {
            if !matches!(self.step(), Some(Step::Compute(_))) {
                self.relay();
            }
            let Some(step) = self.step().cloned() else {
                return Some(Idle::Finalizing);
            };
            if self.current.is_none() {
                self.current = Some((now, self.begin(&step, now)));
            }
            let (since, ids) = self.current.clone().unwrap();
            let left = ids
                .iter()
                .filter(|id| self.pending.contains_key(id))
                .count();
            match step {
                Step::Compute(time) if now < since + time => return None,
                Step::Poll(_, time) if now < since + time => return Some(Idle::Polling),
                Step::Post(post) => _ = posts.insert(post),
                Step::AwaitPost(_, post) if !posts.contains(&post) => return Some(Idle::Blocked),
                Step::Poll(..) => _ = self.pending.remove(&ids[0]),
                Step::Spin(..) if left > 0 && self.is_seen_to_spin() => return Some(Idle::Blocked),
                Step::Spin(..) if left > 0 => return Some(Idle::Polling),
                Step::Wait(Until::All, _) if left > 0 => return Some(Idle::Blocked),
                Step::Wait(Until::Any, _) if left == ids.len() => return Some(Idle::Blocked),
                _ => {}
            }
            (self.done, self.current) = (self.done + 1, None);
            self.changes += 1;
        }
    }

    fn begin(&mut self, step: &Step, now: Time) -> Vec<u32> {
        let send = |to, tag| Request::Send {
            to,
            tag,
            is_held: false,
        };
        let receive = |from, tag| Request::Receive {
            from: Some(from),
            tag: Some(tag),
        };
        match *step {
            Step::Compute(_) | Step::Post(_) | Step::AwaitPost(..) => {}
            Step::Wait(_, ref requests) => {
                return requests.iter().map(|&r| self.start(r)).collect();
            }
            Step::Poll(from, _) => return vec![self.start(receive(from, -1000))],
            Step::Spin(from, tag) => return vec![self.start(receive(from, tag))],
            Step::Relay { from, to, tag } => {
                let id = self.start(receive(from, tag));
                self.relays.push((id, send(to, tag)));
            }
            Step::Thread { to, tag, after } => self.threads.push((now + after, send(to, tag))),
        }
        Vec::new()
    }

    fn relay(&mut self) {
        for (id, next) in std::mem::take(&mut self.relays) {
            match self.pending.contains_key(&id) {
                true => self.relays.push((id, next)),
                false => _ = self.start(next),
            }
        }
    }

    fn start(&mut self, request: Request) -> u32 {
        (self.last_id, self.changes) = (self.last_id + 1, self.changes + 1);
        let id = self.last_id;
        self.pending.insert(id, request);
        if let Request::Send { to, tag, is_held } = request {
            let (from, held) = (self.rank, is_held.then_some(id));
            self.link(to).sent += 1;
            match to == from {
                true => self.arrive(Arrival { from, tag, held }),
                false => self
                    .outbox
                    .push((to, Packet::Message(Arrival { from, tag, held }))),
            }
            if !is_held {
                self.complete(id);
            }
        } else if let Some(at) = self.unexpected.iter().position(|a| accepts(request, a)) {
            let arrival = self.unexpected.remove(at);
            self.join(id, arrival);
        }
        id
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.link(arrival.from).received += 1;
        self.changes += 1;
        match self.pending.iter().find(|(_, r)| accepts(**r, &arrival)) {
            Some((&id, _)) => self.join(id, arrival),
            None => self.unexpected.push(arrival),
        }
    }

    fn join(&mut self, receive: u32, arrival: Arrival) {
        self.complete(receive);
        match arrival.held {
            Some(send) if arrival.from == self.rank => self.complete(send),
            Some(send) => self.outbox.push((arrival.from, Packet::Matched(send))),
            None => {}
        }
    }

    fn complete(&mut self, id: u32) {
        self.pending.remove(&id);
        self.changes += 1;
    }

    fn link(&mut self, peer: Rank) -> &mut Link {
        let new = Link {
            peer,
            ..Link::default()
        };
        self.links.entry(peer).or_insert(new)
    }

    fn needs<'a>(&self, ids: impl Iterator<Item = &'a u32>) -> Vec<Need> {
        let needs = ids.filter_map(|id| self.pending.get(id)).map(|request| {
            let (bytes, hold) = (8, Hold::Protocol);
            let (action, peer, tag) = match *request {
                Request::Send { to, tag, .. } => {
                    (Action::Send { bytes, hold }, Some(to), Some(tag))
                }
                Request::Receive { from, tag } => (Action::Receive, from, tag),
            };
            let peer = peer.map_or(Party::AnyMember, Party::Rank);
            Need {
                action,
                peer,
                context: 0,
                tag,
            }
        });
        needs.collect()
    }
}

fn accepts(request: Request, arrival: &Arrival) -> bool {
    matches!(request, Request::Receive { from, tag }
        if from.is_none_or(|from| from == arrival.from)
            && tag.map_or(arrival.tag >= 0, |tag| tag == arrival.tag))
}

impl Host for Process {
    fn state(&mut self) -> RankState {
        let wait = |until, ids: &[u32]| Wait {
            until,
            needs: self.needs(ids.iter()),
            background: self.needs(self.relays.iter().map(|(id, _)| id)),
            ..Wait::default()
        };
        let activity = match (self.step(), &self.current) {
            (None, _) => Activity::Finalizing(Call::default()),
            (Some(Step::Wait(until, _)), Some((_, ids))) => Activity::Blocked(wait(*until, ids)),
            (Some(Step::Spin(..)), Some((_, ids))) if self.is_seen_to_spin() => {
                Activity::Blocked(wait(Until::Any, ids))
            }
            (Some(Step::Poll(..) | Step::Spin(..)), Some((_, ids))) => {
                Activity::Polling(wait(Until::Any, ids))
            }
            (Some(&Step::AwaitPost(from, _)), Some(_)) => Activity::Blocked(Wait {
                needs: vec![Need {
                    action: Action::Collective,
                    peer: Party::Rank(from),
                    context: 0,
                    tag: None,
                }],
                ..wait(Until::All, &[])
            }),
            _ => Activity::Outside,
        };
        let links = self.links.values().map(|link| {
            let is_offer = |r: &&Request| matches!(r, Request::Send { to, .. } if *to == link.peer);
            let is_held = |a: &&Arrival| a.from == link.peer && a.held.is_some();
            Link {
                offered: self.pending.values().filter(is_offer).count() as u32,
                held: self.unexpected.iter().filter(is_held).count() as u32,
                ..*link
            }
        });
        let unmatched = self.unexpected.iter().map(|arrival| Message {
            from: Party::Rank(arrival.from),
            context: 0,
            tag: arrival.tag,
            bytes: 8,
        });
        let mut state = RankState {
            // MPI forbids finalizing with a collective under way, but a bug may do it.
            is_moving: self.step().is_none() && !self.relays.is_empty(),
            activity,
            stamp: self.changes,
            has_active_threads: !self.threads.is_empty(),
            links: links.collect(),
            unmatched: unmatched.collect(),
            comms: vec![Comm {
                members: (0..self.size).collect(),
                ..Comm::default()
            }],
            ..RankState::default()
        };
        state.trim();
        state
    }

    fn stamp(&self) -> u64 {
        self.changes
    }

    fn send(&mut self, to: Rank, note: Vec<u8>) {
        self.outbox.push((to, Packet::Note(note)));
    }

    fn absence(&self, _: Rank) -> (Absence, String) {
        (Absence::Silent, "host".into())
    }

    fn report(&mut self, survey: &Survey, finding: &Finding, sequel: Sequel) {
        self.sequels.push(sequel);
        self.reports.push((survey.clone(), finding.clone()));
    }
}
