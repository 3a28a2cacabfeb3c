//! The program's operations that have requests, and the rules about their buffers.

use std::collections::HashMap;
use std::sync::Arc;

use super::buffers::{Footprint, Verdicts};
use crate::diagnose::check::{Extents, Finding, Rule, Side};

/// Many columns of one array may be pending, and each new one is compared with only so many.
const MOST_COMPARED: usize = 256;

/// An operation is a send, a receive or a collective of the program's.
pub struct Operation {
    pub side: Side,
    /// The memory that it reads, and that it writes.
    pub buffers: [Option<Arc<Footprint>>; 2],
    pub is_ready: bool,
    /// The ledger's time when it started.
    pub posted: u64,
    /// Counts the starts of all operations, since a handle may pass to another thread's.
    pub serial: u64,
    /// Whether it has started, and the program has yet to complete or free it.
    pub is_pending: bool,
    /// Of what it reads, as it started.
    pub checksum: Option<u32>,
}

/// `Operations` holds the latest operation of each request, by its handle. That of a freed receive
/// stays, as it may match later.
#[derive(Default)]
pub struct Operations {
    by_handle: HashMap<usize, Operation>,
    /// Of those that are pending, in the order of `Operation::buffers`.
    extents: [Extents; 2],
    verdicts: Verdicts,
}

impl Operation {
    pub fn new(side: Side, buffers: [Option<Arc<Footprint>>; 2]) -> Self {
        Self {
            side,
            buffers,
            is_ready: false,
            posted: 0,
            serial: 0,
            is_pending: false,
            checksum: None,
        }
    }
}

impl Operations {
    pub fn get(&mut self, handle: usize) -> Option<&mut Operation> {
        self.by_handle.get_mut(&handle)
    }

    /// Returns the request's last. Drop that with the plugin's lock free.
    pub fn insert(&mut self, handle: usize, operation: Operation) -> Option<Operation> {
        self.settle(handle);
        self.by_handle.insert(handle, operation)
    }

    /// Drop the result with the plugin's lock free.
    pub fn remove(&mut self, handle: usize) -> Option<Operation> {
        self.settle(handle);
        self.by_handle.remove(&handle)
    }

    /// Makes it pending, and returns its overlap with any other that is.
    pub fn begin(&mut self, handle: usize) -> Option<Finding> {
        self.settle(handle);
        let mut operation = self.by_handle.remove(&handle)?;
        let overlap = self.overlap(&operation);
        for (extents, buffer) in self.extents.iter_mut().zip(&operation.buffers) {
            (buffer.iter()).for_each(|it| extents.insert(it.bounds.clone(), handle));
        }
        operation.is_pending = true;
        self.by_handle.insert(handle, operation);
        overlap
    }

    /// Gives its memory back to the program.
    pub fn settle(&mut self, handle: usize) {
        if let Some(operation) = self.by_handle.get_mut(&handle).filter(|it| it.is_pending) {
            operation.is_pending = false;
            for (extents, buffer) in self.extents.iter_mut().zip(&operation.buffers) {
                (buffer.iter()).for_each(|it| extents.remove(it.bounds.clone(), handle));
            }
        }
    }

    /// Compares an operation that is about to start with those that are pending.
    pub fn overlap(&mut self, new: &Operation) -> Option<Finding> {
        // Only reading twice is right.
        let pairs = [(1, 1), (1, 0), (0, 1)];
        let old = pairs.into_iter().find_map(|(ours, theirs)| {
            let buffer = new.buffers[ours].as_ref()?;
            let near = self.extents[theirs].meeting(buffer.bounds.clone());
            let mut near = near.take(MOST_COMPARED).map(|it| &self.by_handle[&it]);
            near.find(|old| {
                (old.buffers[theirs].as_ref()).is_some_and(|it| self.verdicts.meet(buffer, it))
            })
        })?;
        let (rule, sides) = (Rule::Overlap, vec![old.side.clone(), new.side.clone()]);
        Some(Finding { rule, sides })
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<(usize, &Operation)> {
        let all = self.by_handle.iter().map(|(&handle, it)| (handle, it));
        let mut pending = Vec::from_iter(all.filter(|(_, it)| it.is_pending));
        pending.sort_by_key(|(_, it)| it.serial);
        pending
    }
}
