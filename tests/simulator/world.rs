//! Several engines on one fabric. Each operation is also entered in the ledger.

use std::time::Duration;

use fastrand::Rng;
use tagmq::internals::engine::{
    Claim, Client, Engine, Envelope, Limits, Mode, Outcome, Source, Started,
};
use tagmq::internals::matching::{Handle, Key, Pattern};

use crate::buffers::{Outgoing, Room};
use crate::fabric::{Fabric, Port, Weather, peer_id};
use crate::ledger::{Fate, Life, Message, Rank, SharedLedger, Witness};

/// Far more than any simulation needs, unless it is going round in circles.
const MOST_ROUNDS: usize = 200_000;

pub const EVERYTHING: Pattern = Pattern {
    key: Key {
        context_source: 0,
        tag: 0,
    },
    mask: Key {
        context_source: 0,
        tag: 0,
    },
};

pub struct World {
    pub rng: Rng,
    pub ledger: SharedLedger,
    pub engines: Vec<Engine<Witness>>,
    pub fabric: Fabric,
    /// By rank. A stopped one does not poll, as in a debugger.
    pub is_stopped: Vec<bool>,
    now: Duration,
    limit: usize,
    /// By message and by receive. They are kept when stale, as a program's are.
    send_handles: Vec<Option<Handle>>,
    receive_handles: Vec<Option<Handle>>,
    claims: Vec<(Claim, usize)>,
}

impl World {
    pub fn new(mut rng: Rng, ranks: usize, limit: usize) -> Self {
        let short = rng.usize(64..200);
        let mut odds = || [0, 20, 80][rng.usize(..3)];
        let weather = Weather {
            full_odds: odds(),
            held_odds: odds(),
            bulk_odds: odds(),
            capacity: [1, 3, 1000][rng.usize(..3)],
            limits: Limits {
                short,
                fragment: short + rng.usize(..200),
                eager: [0, 500, 1500][rng.usize(..3)],
            },
        };
        let ledger = SharedLedger::default();
        ledger.borrow_mut().ranks = vec![Rank::default(); ranks];
        let open = |_| {
            let mut engine = Engine::new(Witness(ledger.clone()), limit, ranks);
            (1..ranks).for_each(|_| _ = engine.add_peer(weather.limits, engine.first_credit()));
            engine
        };
        Self {
            engines: (0..ranks).map(open).collect(),
            fabric: Fabric::new(ranks, weather, rng.fork(), ledger.clone()),
            rng,
            ledger,
            is_stopped: vec![false; ranks],
            now: Duration::ZERO,
            limit,
            send_handles: Vec::new(),
            receive_handles: Vec::new(),
            claims: Vec::new(),
        }
    }

    pub fn life(&self, rank: usize) -> Life {
        self.ledger.borrow().ranks[rank].life
    }

    pub fn message(&self, id: usize) -> Message {
        self.ledger.borrow().messages[id]
    }

    /// The sender is the key's source.
    pub fn send(&mut self, to: usize, key: Key, len: usize, mode: Mode) -> usize {
        let (id, from) = (self.send_handles.len(), key.source() as usize);
        self.ledger.borrow_mut().messages.push(Message {
            from,
            to,
            envelope: Envelope { key, len },
            mode,
            fate: Fate::Queued,
            is_cancel_asked: false,
            outcome: None,
        });
        if from == to {
            self.ledger.borrow_mut().arrive(id);
        }
        let element = self.rng.bool().then(|| self.rng.usize(1..=32));
        let (engine, request) = (&mut self.engines[from], Outgoing::new(id, len, element));
        let port = &mut Port(&mut self.fabric, from);
        let peer = peer_id(from, to);
        let bytes = request
            .bytes()
            .filter(|_| mode == Mode::Standard && self.rng.bool());
        let started =
            match bytes.is_some_and(|bytes| engine.inject(port, peer, key, bytes).is_sent()) {
                true => Started::Finished(request),
                false => engine.send(port, peer, key, mode, request),
            };
        let handle = match started {
            Started::Pending(handle) => Some(handle),
            Started::Finished(request) => {
                engine.client.sent(request, Outcome::Done);
                None
            }
        };
        self.send_handles.push(handle);
        id
    }

    pub fn receive(&mut self, rank: usize, pattern: Pattern, capacity: usize) -> usize {
        let id = self.ledger.borrow_mut().add_receive(rank, pattern);
        self.ledger.borrow_mut().post(id);
        let room = Room::new(id, capacity, self.rng.u8(..4) == 0);
        let handle = self.engines[rank].receive(pattern, room);
        self.receive_handles.push(handle);
        id
    }

    pub fn probe(&mut self, rank: usize, pattern: Pattern) {
        let id = self.ledger.borrow().find(rank, pattern);
        let expected = id.map(|id| self.message(id).envelope);
        assert_eq!(self.engines[rank].probe(pattern), expected);
    }

    pub fn claim(&mut self, rank: usize, pattern: Pattern) {
        let id = self.ledger.borrow().find(rank, pattern);
        let (claim, envelope) = self.engines[rank].claim(pattern).unzip();
        assert_eq!(envelope, id.map(|id| self.message(id).envelope));
        if let Some((claim, id)) = claim.zip(id) {
            self.ledger.borrow_mut().take(id, Fate::Claimed);
            self.claims.push((claim, id));
        }
    }

    /// Returns false if the rank has no claim.
    pub fn receive_claimed(&mut self, rank: usize, capacity: usize) -> bool {
        self.rng.shuffle(&mut self.claims);
        let is_ours = |&(_, id): &(Claim, usize)| self.message(id).to == rank;
        let Some(at) = self.claims.iter().position(is_ours) else {
            return false;
        };
        let (claim, message) = self.claims.swap_remove(at);
        let id = self.ledger.borrow_mut().add_receive(rank, EVERYTHING);
        self.ledger.borrow_mut().join(id, message);
        self.receive_handles.push(None);
        self.engines[rank].receive_claimed(claim, Room::new(id, capacity, self.rng.bool()));
        true
    }

    pub fn cancel_send(&mut self, id: usize) {
        let message = self.message(id);
        if message.outcome.is_none() {
            let mut ledger = self.ledger.borrow_mut();
            ledger.messages[id].is_cancel_asked = true;
            if message.from == message.to {
                ledger.take(id, Fate::Withdrawn);
            }
        }
        if let Some(handle) = self.send_handles[id] {
            self.engines[message.from].cancel_send(handle, |send| send.id == id);
        }
    }

    pub fn cancel_receive(&mut self, id: usize) {
        let mut ledger = self.ledger.borrow_mut();
        let receive = &mut ledger.receives[id];
        receive.is_cancelled = receive.message.is_none();
        let rank = receive.rank;
        ledger.ranks[rank].posted.retain(|&other| other != id);
        drop(ledger);
        if let Some(handle) = self.receive_handles[id] {
            self.engines[rank].cancel_receive(handle, |room| room.id == id);
        }
    }

    /// Moves a context's waiting messages to one that nobody sends in.
    pub fn rekey(&mut self, rank: usize, context: u32) {
        let pattern = Pattern {
            key: Key::new(context, 0, 0),
            mask: Key::new(u32::MAX, 0, 0),
        };
        let new_key = |key: Key| Key::new(!context, key.source(), key.tag);
        self.ledger.borrow_mut().rekey(rank, pattern, new_key);
        self.engines[rank].rekey(pattern, new_key);
    }

    pub fn begin_close(&mut self, rank: usize) {
        self.ledger.borrow_mut().ranks[rank].life = Life::Closing;
        self.engines[rank].begin_close();
    }

    pub fn flush(&mut self, rank: usize) {
        self.engines[rank].flush(&mut Port(&mut self.fabric, rank));
    }

    pub fn poll(&mut self, rank: usize) {
        if !self.is_running(rank) || self.is_stopped[rank] {
            return;
        }
        if self.rng.u8(..16) == 0 {
            self.tick(rank);
        }
        self.fabric.poll(rank, &mut self.engines[rank]);
        let engine = &mut self.engines[rank];
        engine.resume(&mut Port(&mut self.fabric, rank));
        assert!(engine.counters().held_peak <= self.limit);
        let is_answered = engine.remote_peers().all(|id| !engine.awaits_ack(id));
        if is_answered && engine.is_quiet() && self.life(rank) == Life::Closing {
            self.fabric.depart(rank, Life::Closed);
            let (sends, receives) = self.engines[rank].abandon();
            assert!(sends.is_empty() && receives.is_empty());
        }
    }

    pub fn tick(&mut self, rank: usize) {
        self.now += Duration::from_millis(100);
        self.engines[rank].upkeep(self.now);
        self.engines[rank].request_receipts(|_| true);
    }

    /// Polls until the send is over. Returns false if it is still waiting after many ticks.
    pub fn wait_for_send(&mut self, id: usize) -> bool {
        let ranks = 0..self.engines.len();
        (0..3000).any(|_| {
            ranks.clone().for_each(|rank| self.poll(rank));
            self.message(id).outcome.is_some()
        })
    }

    pub fn is_running(&self, rank: usize) -> bool {
        matches!(self.life(rank), Life::Open | Life::Closing)
    }

    /// Polls until nothing more can happen.
    pub fn settle(&mut self) {
        let ranks = 0..self.engines.len();
        for _ in 0..MOST_ROUNDS {
            ranks.clone().for_each(|rank| self.poll(rank));
            let mut running = ranks.clone().filter(|&rank| self.is_running(rank));
            if running.all(|rank| self.fabric.is_idle(rank) && !self.engines[rank].has_work()) {
                return;
            }
        }
        panic!("the engines never came to rest");
    }

    /// Receives whatever is left, and cancels the receives that nothing is left for.
    pub fn drain(&mut self, capacity: usize) {
        self.settle();
        for rank in 0..self.engines.len() {
            while self.is_running(rank) && self.receive_claimed(rank, capacity) {}
            while self.is_running(rank) && self.engines[rank].probe(EVERYTHING).is_some() {
                self.receive(rank, EVERYTHING, capacity);
            }
        }
        self.settle();
        for id in 0..self.receive_handles.len() {
            if self.is_running(self.ledger.borrow().receives[id].rank) {
                self.cancel_receive(id);
            }
        }
        for (rank, engine) in self.engines.iter().enumerate() {
            let is_empty = engine.is_quiet() && engine.counters().held_bytes == 0;
            assert!(is_empty || !self.is_running(rank));
        }
    }

    /// Every request of the living has ended, and nothing has touched a buffer since.
    pub fn assert_all_ended(&self) {
        let ledger = self.ledger.borrow();
        let is_dead = |rank| self.life(rank) == Life::Dead;
        for message in &ledger.messages {
            assert!(
                message.outcome.is_some() || is_dead(message.from),
                "{message:?}"
            );
        }
        for receive in &ledger.receives {
            assert!(
                receive.outcome.is_some() || is_dead(receive.rank),
                "{receive:?}"
            );
        }
        ledger
            .spent_rooms
            .iter()
            .for_each(|room| room.assert_holds(&[]));
    }
}
