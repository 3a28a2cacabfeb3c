//! A peer as the kernel knows it: cross-process copies (CMA), and its state.

use std::io;

use crate::sys::proc::ProcessState;
use crate::sys::region::Region;
use crate::transport::WorkerId;

/// A local peer's process.
pub struct Process {
    pub worker: WorkerId,
    id: u32,
    /// Where it keeps its worker's name, in its own address space.
    name_at: u64,
    /// `None` until tried.
    is_reachable: Option<bool>,
}

/// The way that a cross-process copy goes: from the peer, or to it.
#[derive(Clone, Copy)]
pub enum Direction {
    Pull,
    Push,
}

impl Process {
    pub fn new(worker: WorkerId, id: u32, name_at: u64, may_copy: bool) -> Self {
        Self {
            worker,
            id,
            name_at,
            is_reachable: (!may_copy).then_some(false),
        }
    }

    /// Reading its name from its memory proves both the permission and the process id.
    pub fn is_reachable(&mut self) -> bool {
        if self.is_reachable.is_none() {
            self.is_reachable = Some(self.read_name().is_ok_and(|name| name == self.worker));
        }
        self.is_reachable == Some(true)
    }

    /// Whether a copy has been refused, or is not allowed.
    pub fn is_out_of_reach(&self) -> bool {
        self.is_reachable == Some(false)
    }

    /// After one refusal, it counts as out of reach for good.
    pub fn copy(&mut self, direction: Direction, ours: Region, theirs: u64) -> bool {
        let result = self.copy_all(direction, ours, theirs);
        if let Err(error) = &result {
            tracing::debug!("a cross-process copy failed ({error}); staging from now on");
            self.is_reachable = Some(false);
        }
        result.is_ok()
    }

    /// Whether it is held by a signal or a debugger, as far as we can tell.
    pub fn is_stopped(&self) -> bool {
        ProcessState::of(self.id) == ProcessState::Stopped
    }

    /// Whether none of its threads can write any more. They die one by one, in any order.
    pub fn is_gone(&self) -> bool {
        if ProcessState::of(self.id) == ProcessState::Gone {
            return true;
        }
        // Its number may have passed to another program.
        match self.read_name() {
            Ok(name) => name != self.worker,
            Err(error) => error.raw_os_error() == Some(libc::EFAULT),
        }
    }

    fn read_name(&self) -> io::Result<WorkerId> {
        let mut name = [0; 8];
        // SAFETY: the bytes outlive the copy, which is their only user.
        let into = unsafe { Region::new(name.as_mut_ptr(), name.len()) };
        self.copy_all(Direction::Pull, into, self.name_at)?;
        Ok(WorkerId(u64::from_ne_bytes(name)))
    }

    fn copy_all(&self, direction: Direction, mut ours: Region, mut theirs: u64) -> io::Result<()> {
        let call = match direction {
            Direction::Pull => libc::process_vm_readv,
            Direction::Push => libc::process_vm_writev,
        };
        while ours.size() > 0 {
            let [local, remote] = [ours.start().cast(), theirs as *mut _].map(|at| libc::iovec {
                iov_base: at,
                iov_len: ours.size(),
            });
            // SAFETY: our side is a region that is still lent, and the kernel checks the other.
            let copied = unsafe { call(self.id as libc::pid_t, &local, 1, &remote, 1, 0) };
            if copied <= 0 {
                return Err(io::Error::last_os_error());
            }
            ours = ours.part(copied as usize, usize::MAX);
            theirs = theirs.wrapping_add(copied as u64);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_gone_only_once_it_has_ended_or_its_number_is_another_programs() {
        let name = 0x1234_5678_u64;
        let name_at = (&raw const name) as u64;
        let at = |worker, id| Process::new(WorkerId(worker), id, name_at, true);
        assert!(!at(name, std::process::id()).is_gone());
        assert!(at(name + 1, std::process::id()).is_gone());
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        assert!(at(name, child.id()).is_gone());
    }
}
