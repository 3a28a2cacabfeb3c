//! Follows a collective of the program's, in any form.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use super::calls::{self, Checked};
use super::checker::Checker;
use super::operations::Operation;
use crate::diagnose::check::{Common, Entered, Id};
use crate::engine::PeerId;
use crate::openmpi::lock::lock;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;

/// A `Collective` is a member's arguments, as far as they count on that member.
pub struct Collective {
    pub comm: Comm,
    /// The function that a program would have called, and a number that stands for it.
    pub name: &'static str,
    pub kind: u16,
    /// Whether every member makes the call. Those among neighbours may be skipped.
    pub is_for_all: bool,
    pub root: Option<u32>,
    pub operation: Option<String>,
    /// What must be alike in every member.
    pub common: Option<Data>,
    pub lengths: Vec<usize>,
    /// The parts that those do not settle, with the rank at their other end.
    pub sent: Vec<(usize, Data)>,
    pub expected: Vec<(usize, Data)>,
    /// The memory that it reads, and that it writes, where one description covers that.
    pub buffers: [Option<Data>; 2],
}

impl Checked {
    /// Call it before the collective starts. `made_collective` follows if it is a nonblocking one.
    pub fn of_collective(collective: Collective) -> Self {
        let (mut checked, mut plugin) = (Self::enter(), lock());
        // A collective on one host may read no ring, and the others' notes are there.
        plugin.poll();
        let enter = |checker: &mut Checker| checker.enter(collective);
        checked.operation = calls::with(&mut plugin, enter).flatten();
        checked
    }

    pub fn made_collective(&mut self, handle: usize) {
        let Some(operation) = self.operation.take() else {
            return;
        };
        let checksum = operation.buffers[0].as_ref().and_then(|it| it.checksum());
        calls::with(&mut lock(), |checker| {
            (self.spent).extend(checker.operations.insert(handle, operation));
            checker.begin(handle, checksum);
        });
    }

    /// A collective has failed for its lengths, which may end the job. Another member may be the
    /// one to find out why, so the first such call gives it time.
    pub fn note_failure() {
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        if Self::is_on() && !HAS_FAILED.swap(true, Ordering::Relaxed) {
            calls::linger();
        }
    }
}

impl Checker {
    fn enter(&mut self, collective: Collective) -> Option<Operation> {
        let Collective { comm, lengths, .. } = collective;
        let call = self.call(|name| name == collective.name)?;
        let mut amount = |data| self.datatypes.amount(data, &mut self.ledger.catalog).0;
        let peer = |rank: usize| comm.peer((rank % comm.size()) as c_int);
        let [sent, expected] = [collective.sent, collective.expected].map(|parts| {
            Vec::from_iter(parts.into_iter().map(|(rank, it)| (peer(rank), amount(it))))
        });
        let common = Common {
            call,
            context: comm.context(),
            kind: collective.kind,
            root: collective.root,
            operation: collective.operation,
            amount: collective.common.map(amount),
            lengths: (!lengths.is_empty()).then(|| Id::of(lengths)),
        };
        let buffers = collective.buffers.map(|it| self.measure(it?).1);
        let operation = Operation::new(common.side(PeerId::SELF), buffers);
        let overlap = self.operations.overlap(&operation);
        self.find_misuse(overlap);
        let rank = comm.our_rank() as usize;
        let ring = [rank + comm.size() - 1, rank + 1].map(peer);
        self.ledger.enter(Entered {
            common,
            ring: collective.is_for_all.then_some(ring),
            sent,
            expected,
        });
        Some(operation)
    }
}
