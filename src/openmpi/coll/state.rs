//! All that the collectives keep in the plugin, and how the nonblocking ones move on.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::group::{Entry, Group};
use super::port::{Port, Shared};
use super::record::{Record, Watch};
use super::step::Step;
use crate::coll::{Awaited, Board, Member, Members, Process, Team};
use crate::engine::PeerId;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::losses::Losses;
use crate::sys::copy;
use crate::transport::shm::BOARD_LEN;
use crate::worker::wait::CollectiveLimits;
use crate::worker::{Turn, Worker};

/// Polls in which nothing moves, between looks at whether the awaited members are away.
const POLLS_PER_LOOK: u32 = 32;
/// The longest wait between two wakings of a member that stays away.
const LONGEST_ABSENCE: Duration = Duration::from_millis(500);

/// After a call has moved, the helper waits this long for its next step, as no post wakes it.
const NEXT_STEP: Duration = Duration::from_micros(30);

/// This holds the collectives of every communicator.
pub struct Collectives {
    shared: Rc<Shared>,
    /// The processes that have the component. A communicator gets it only if all its members do.
    pub peers: HashSet<PeerId>,
    /// By their `id`, for duplicates to share.
    members: HashMap<u64, Weak<Members>>,
    /// By context.
    groups: HashMap<u32, NonNull<Group>>,
    running: Vec<&'static Record>,
    /// Those that have ended or need the user's operation, for one of the program's threads.
    news: VecDeque<&'static Record>,
    pub(super) idle: Vec<&'static Record>,
    fruitless_polls: u32,
}

/// This describes a nonblocking or persistent collective that waits for another member.
pub struct Unfinished {
    pub comm: Comm,
    /// The address of its request.
    pub request: usize,
    /// Only an act of this member's can move it.
    pub peer: PeerId,
}

fn board_of(worker: &Worker<Completions>, peer: PeerId) -> Option<Board> {
    const { assert!(Board::LEN <= BOARD_LEN) };
    let owner = worker.identity_of(peer).0.0;
    // SAFETY: that part of a segment is kept for this, and the handle keeps it mapped.
    (worker.board_of(peer)).map(|(start, presence)| unsafe { Board::new(start, presence, owner) })
}

impl Collectives {
    pub fn new(worker: &Worker<Completions>) -> Self {
        let board = board_of(worker, PeerId::SELF);
        // Ranks that share a core cannot work at once.
        if copy::is_slow_to_start() || !worker.may_spin() {
            board.iter().for_each(Board::ask_for_long_fragments);
        }
        Self {
            shared: Rc::new(Shared::new(Process::new(board))),
            peers: HashSet::from([PeerId::SELF]),
            members: HashMap::new(),
            groups: HashMap::new(),
            running: Vec::new(),
            news: VecDeque::new(),
            idle: Vec::new(),
            fruitless_polls: 0,
        }
    }

    /// `None` if some member does without the component. It needs no word with the others.
    pub(super) fn make_group(&mut self, worker: &Worker<Completions>, comm: Comm) -> Option<Group> {
        let member = |peer: &PeerId| {
            let (id, host) = worker.identity_of(*peer);
            Member { id: id.0, host }
        };
        let id = Members::id_of(comm.peers().iter().map(|peer| member(peer).id));
        let members = match self.members.get(&id).and_then(Weak::upgrade) {
            Some(members) => members,
            None if !comm.peers().iter().all(|peer| self.peers.contains(peer)) => return None,
            None => {
                let list = Vec::from_iter(comm.peers().iter().map(member));
                let board_of = |rank: usize| board_of(worker, comm.peer(rank as c_int));
                let members = Rc::new(Members::new(&list, comm.our_rank() as usize, &board_of));
                self.members.insert(id, Rc::downgrade(&members));
                members
            }
        };
        let shared = Rc::clone(&self.shared);
        Some(Group::new(
            Team::new(members, comm.context()),
            Port { shared, comm },
        ))
    }

    /// # Safety
    /// The group must stay in place until `remove_group`.
    pub(super) unsafe fn add_group(&mut self, group: &Group) {
        self.groups.insert(group.context, group.into());
    }

    pub(super) fn remove_group(&mut self, group: &Group) {
        let (context, id) = (group.context, group.team.members().id());
        if self.groups.get(&context) == Some(&group.into()) {
            self.groups.remove(&context);
        }
        if self
            .members
            .get(&id)
            .is_some_and(|it| it.strong_count() <= 1)
        {
            self.members.remove(&id);
        }
    }

    /// Clears away what a failed collective may have left on a context that is being used again.
    /// Every member has then freed the old communicator, and none can have used the new one.
    pub fn make_way(&mut self, worker: &mut Worker<Completions>, comm: Comm) {
        let ids = comm
            .peers()
            .iter()
            .map(|&peer| worker.identity_of(peer).0.0);
        let team = Team::id_of(Members::id_of(ids), comm.context());
        self.shared.process.withdraw_posts(team, &|id| {
            let mut peers = comm.peers().iter();
            board_of(
                worker,
                *peers.find(|&&it| worker.identity_of(it).0.0 == id)?,
            )
        });
        let shared = Rc::clone(&self.shared);
        let port = Port { shared, comm };
        worker.take_local_arrivals();
        // SAFETY: it is not used again before the port is dropped.
        unsafe { self.shared.lend(worker) };
        Process::discard_notices(team, &port);
    }

    /// Whether any nonblocking collective waits for another member.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.running.is_empty()
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub(super) fn next_news(&mut self) -> Option<&'static Record> {
        self.news.pop_front()
    }

    /// Changes whenever a collective of any form starts, posts, reads, sends or receives.
    pub fn moves(&self) -> u64 {
        self.shared.process.moves()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        self.running.iter().filter_map(|record| {
            let job = record.job();
            let comm = job.group.port.comm;
            Some(Unfinished {
                comm,
                request: record.raw().addr(),
                peer: comm.peer(record.awaited_rank()? as c_int),
            })
        })
    }

    /// The last few blocking calls on the communicator of that context, oldest first.
    pub fn recent(&self, context: u32) -> Vec<Entry> {
        // SAFETY: a group is removed before it is dropped.
        let group = self
            .groups
            .get(&context)
            .map(|group| unsafe { group.as_ref() });
        group.into_iter().flat_map(Group::recent).collect()
    }

    /// Files a record that has just been polled, and is in neither list.
    #[inline(always)]
    pub(super) fn file(&mut self, record: &'static Record) {
        match record.awaited_rank() {
            Some(_) => self.running.push(record),
            None => self.news.push_back(record),
        }
        self.publish();
    }

    #[inline(always)]
    fn publish(&self) {
        if let Some(board) = self.shared.process.board() {
            board.set_has_calls(self.is_active());
        }
    }

    /// Polls every nonblocking collective, on any thread. Returns whether any moved.
    #[inline(never)]
    pub fn advance(&mut self, worker: &mut Worker<Completions>, losses: &Losses) -> bool {
        if worker.client().is_muted() {
            // The communicators have been freed.
            self.running.clear();
        }
        let (moves, news) = (self.moves(), self.news.len());
        self.running.retain(|&record| {
            let moves = self.shared.process.moves();
            // SAFETY: we are under the lock, and it is running.
            let step = unsafe { record.step(worker, losses) };
            if self.shared.process.moves() != moves {
                record.watch.set(None);
            }
            let is_news = matches!(
                step,
                Step::Ended(_) | Step::Awaits(Awaited::Operation { .. })
            );
            self.news.extend(is_news.then_some(record));
            !is_news
        });
        if (moves, news) != (self.moves(), self.news.len()) {
            self.fruitless_polls = 0;
            self.publish();
            return true;
        }
        self.fruitless_polls = self.fruitless_polls.wrapping_add(1);
        let may_sleep = worker.presence().waiters.is_armed();
        if may_sleep || self.fruitless_polls.is_multiple_of(POLLS_PER_LOOK) {
            self.wake_absent(CollectiveLimits::new(worker.may_spin()).absence);
        }
        false
    }

    /// Adds the nonblocking collectives to a turn of the helper, until the program `is_waiting`.
    pub fn help(
        &mut self,
        worker: &mut Worker<Completions>,
        losses: &Losses,
        turn: Turn,
        is_waiting: impl Fn() -> bool,
    ) -> Turn {
        let mut last_moved: Option<Instant> = None;
        while self.is_active() && turn != Turn::Interrupted {
            if self.advance(worker, losses) {
                last_moved = Some(Instant::now());
                worker.wake_waiters();
            } else if last_moved.is_none_or(|at| at.elapsed() > NEXT_STEP) {
                self.wake_absent(CollectiveLimits::new(false).absence);
                break;
            }
            if is_waiting() {
                return Turn::Interrupted;
            }
            worker.progress();
        }
        match turn {
            Turn::Interrupted => turn,
            _ if last_moved.is_some() => Turn::Again,
            Turn::Listening | Turn::Idle if self.is_active() => Turn::Unfinished,
            _ => turn,
        }
    }

    /// Wakes the helpers of the members on this host that hold us up while their programs compute.
    fn wake_absent(&self, absence: Duration) {
        let mut now = None;
        for record in &self.running {
            let members = record.job().group.team.members();
            let board = record
                .awaited_rank()
                .and_then(|rank| members.board_of(rank));
            let Some(theirs) = board.filter(|it| it.has_calls()).map(Board::presence) else {
                continue;
            };
            let (heartbeat, now) = (theirs.heartbeat(), *now.get_or_insert_with(Instant::now));
            let patience = match record.watch.get() {
                None => absence,
                Some(watch) if now - watch.since < watch.patience => continue,
                Some(watch) if watch.heartbeat != heartbeat || theirs.is_engaged() => {
                    watch.patience
                }
                Some(watch) => {
                    theirs.wake();
                    // It may itself be waiting for a third, and its helper takes the program's time.
                    (4 * watch.patience).min(LONGEST_ABSENCE)
                }
            };
            record.watch.set(Some(Watch {
                heartbeat,
                since: now,
                patience,
            }));
        }
    }
}
