//! Simulated processes with real boards, their communicators, and two ways to schedule them.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use memmap2::{MmapMut, MmapOptions};
use tagmq::internals::coll::{
    Awaited, Board, Call, Failure, Lane, Member, Members, Process, Task, Team, Turn, nonblocking,
};
use tagmq::internals::sync::{Presence, PresenceHandle};

use crate::cases::compose;
use crate::network::{Network, Port, bytes};

pub type Program<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

pub struct World {
    pub host_of: Vec<usize>,
    pub processes: Vec<Process>,
    pub network: RefCell<Network>,
    /// Rises when a call ends, combines or spends its patience, which the network does not see.
    events: Cell<usize>,
    _memory: Vec<MmapMut>,
}

/// A communicator: its members' processes by rank, and their teams.
pub struct Comm<'a> {
    pub world: &'a World,
    pub processes: Vec<usize>,
    pub teams: Vec<Team>,
    context: u32,
}

impl World {
    /// Ranks fill the hosts in order.
    pub fn of(widths: &[usize]) -> Self {
        let hosts = widths.iter().enumerate();
        Self::new(Vec::from_iter(
            hosts.flat_map(|(host, &width)| vec![host; width]),
        ))
    }

    pub fn new(host_of: Vec<usize>) -> Self {
        let map = |_| {
            MmapOptions::new()
                .len(Board::LEN)
                .no_reserve_swap()
                .map_anon()
        };
        let mut memory = Vec::from_iter(host_of.iter().map(map).map(Result::unwrap));
        let processes = memory.iter_mut().enumerate().map(|(at, memory)| {
            let start = NonNull::new(memory.as_mut_ptr()).unwrap();
            let presence = PresenceHandle::new(Arc::new(Presence::default()));
            // SAFETY: the mapping is new, and lasts as long as the world.
            let board = unsafe { Board::new(start, presence, id_of(at)) };
            // Members need not want the same.
            if at % 3 == 1 {
                board.ask_for_long_fragments();
            }
            Process::new(Some(board))
        });
        Self {
            processes: processes.collect(),
            network: Network::new(&host_of).into(),
            host_of,
            events: Cell::new(0),
            _memory: memory,
        }
    }

    pub fn comm(&self, context: u32, processes: Vec<usize>) -> Comm<'_> {
        let members = Vec::from_iter(processes.iter().map(|&process| Member {
            id: id_of(process),
            host: self.host_of[process] as u64,
        }));
        let board_of = |rank: usize| self.processes[processes[rank]].board().cloned();
        let team = |rank| Team::new(Rc::new(Members::new(&members, rank, &board_of)), context);
        let comm = Comm {
            world: self,
            teams: Vec::from_iter((0..processes.len()).map(team)),
            processes,
            context,
        };
        for (rank, team) in comm.teams.iter().enumerate() {
            let team = Team::id_of(team.members().id(), context);
            let board_of = |id: u64| self.processes[id as usize - 1].board().cloned();
            self.processes[comm.processes[rank]].withdraw_posts(team, &board_of);
            Process::discard_notices(team, &comm.port(rank));
        }
        comm
    }

    pub fn everybody(&self) -> Comm<'_> {
        self.comm(0, Vec::from_iter(0..self.processes.len()))
    }

    fn events_of(&self, process: usize) -> usize {
        let traffic = self.processes[process].traffic();
        self.events.get() + self.network.borrow().events + traffic.posts_and_reads as usize
    }

    /// Returns whether anything happened.
    fn step(&self, process: usize, program: &mut Option<Program<'_>>) -> bool {
        let before = self.events_of(process);
        let has_ended = program.take_if(|it| poll(it.as_mut()).is_ready()).is_some();
        has_ended || self.events_of(process) != before
    }

    /// Runs a program for each process, at uneven and changing speeds. Returns those that hang.
    pub fn run_at_random(&self, programs: Vec<Program<'_>>, rng: &mut Rng) -> Vec<usize> {
        let mut programs = Vec::from_iter(programs.into_iter().map(Some));
        let count = programs.len();
        loop {
            let (slow, mut has_moved) = (rng.usize(..count), false);
            for _ in 0..rng.usize(..count * 30) {
                let process = rng.usize(..count);
                match rng.bool() {
                    _ if process == slow => {}
                    true => has_moved |= self.network.borrow_mut().deliver_one(process),
                    false => has_moved |= self.step(process, &mut programs[process]),
                }
            }
            for (process, program) in programs.iter_mut().enumerate() {
                has_moved |= self.network.borrow_mut().deliver_one(process);
                has_moved |= self.step(process, program);
            }
            if !has_moved {
                return Vec::from_iter((0..count).filter(|&at| programs[at].is_some()));
            }
        }
    }

    /// Lets all do what they can, then delivers all messages, and so on. Returns the flights.
    pub fn run_in_flights(&self, programs: Vec<Program<'_>>) -> usize {
        let mut programs = Vec::from_iter(programs.into_iter().map(Some));
        let mut hosts = vec![Vec::new(); self.network.borrow().loads.len()];
        (self.host_of.iter().enumerate()).for_each(|(process, &host)| hosts[host].push(process));
        for flights in 0.. {
            for host in &hosts {
                let mut step = |moved, &at: &usize| self.step(at, &mut programs[at]) | moved;
                while host.iter().rev().fold(false, &mut step) {}
            }
            if programs.iter().all(Option::is_none) {
                return flights;
            }
            let (mut network, mut has_moved) = (self.network.borrow_mut(), false);
            for process in 0..programs.len() {
                while network.deliver_one(process) {
                    has_moved = true;
                }
            }
            assert!(has_moved, "the calls hang");
        }
        unreachable!()
    }
}

fn id_of(process: usize) -> u64 {
    process as u64 + 1
}

pub fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

impl Comm<'_> {
    fn port(&self, rank: usize) -> Port<'_> {
        Port {
            network: &self.world.network,
            context: self.context,
            rank,
            processes: &self.processes,
        }
    }

    pub async fn call(&self, rank: usize, turn: Turn, task: &Task<'_>) -> Result<(), Failure> {
        let (world, port) = (self.world, self.port(rank));
        let process = &world.processes[self.processes[rank]];
        let call = Call::new(process, &self.teams[rank], &port, turn, task, None);
        call.set_patient(turn.lane == Lane::Blocking);
        let mut patience = 0..20;
        let mut future = pin!(nonblocking::run(&call, task));
        poll_fn(|_| {
            let state = poll(future.as_mut());
            match call.awaited() {
                _ if state.is_ready() => {}
                Awaited::Operation { from, into } => {
                    compose(bytes(from), bytes(into));
                    call.resume();
                }
                Awaited::RoomBriefly(_) => call.set_patient(patience.next().is_some()),
                _ => return state,
            }
            world.events.set(world.events.get() + 1);
            state
        })
        .await
    }
}
