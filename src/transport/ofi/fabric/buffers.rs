//! The fabric's own buffers: the receives kept posted, and the bounce buffers.

use super::super::bounce;
use super::super::endpoint::Verb;
use super::super::sys::fi_addr_t;
use super::{Failure, Ofi, Operation};
use crate::sys::region::Region;
use crate::transport::network::Token;

impl Ofi {
    pub(super) fn set_aside_buffers(&mut self) -> Result<(), i32> {
        if self.endpoint().needs_registration() {
            (0..bounce::FEWEST).try_for_each(|_| self.add_bounce_buffer())?;
        }
        match self.post_receives() {
            Err(error) if self.unposted.len() == self.receives => Err(error),
            _ => Ok(()),
        }
    }

    fn add_bounce_buffer(&mut self) -> Result<(), i32> {
        let (slot, buffer) = (
            self.take_slot(),
            vec![0; self.profile.abilities.packet_size],
        );
        // SAFETY: the slot keeps the buffer for as long as it is registered.
        let registered = unsafe {
            let whole = Region::new(buffer.as_ptr(), buffer.len());
            self.endpoint().register(slot, Verb::Send(0), whole)
        };
        self.operations[slot] = Operation::Bounce(None, buffer);
        match registered {
            Ok(()) => self.bounces.add(slot),
            Err(_) => {
                self.release(slot);
                self.bounces.stop_growing();
            }
        }
        registered
    }

    /// Sends the `pieces` of one packet. Without a token, only a failure is reported.
    pub(super) fn send_bounced(
        &mut self,
        to: fi_addr_t,
        pieces: [&[u8]; 2],
        token: Option<Token>,
    ) -> Result<(), i32> {
        if self.bounces.free.is_empty() && self.bounces.may_grow() {
            // Without another, the packet waits for one that is in use.
            let _ = self.add_bounce_buffer();
        }
        let (Some(&slot), Some(endpoint)) = (self.bounces.free.last(), &mut self.endpoint) else {
            return Err(libc::EAGAIN);
        };
        let Operation::Bounce(sending, buffer) = &mut self.operations[slot] else {
            unreachable!("a bounce buffer keeps its slot");
        };
        let ([head, tail], len) = (pieces, pieces[0].len() + pieces[1].len());
        buffer[..head.len()].copy_from_slice(head);
        buffer[head.len()..len].copy_from_slice(tail);
        // SAFETY: the slot is free, and its buffer is left alone until it completes.
        unsafe { endpoint.post(slot, Verb::Send(to), Region::new(buffer.as_ptr(), len)) }?;
        *sending = Some(token);
        self.bounces.free.pop();
        Ok(())
    }

    pub(super) fn add_receives(&mut self, count: usize) {
        for _ in 0..count.min(self.profile.most_receives - self.receives) {
            let slot = self.take_slot();
            let buffer = vec![0; self.profile.abilities.packet_size];
            self.operations[slot] = Operation::Arrival(buffer);
            self.unposted.push(slot);
            self.receives += 1;
        }
    }

    /// Any that are refused wait for the next call.
    #[inline]
    pub(super) fn post_receives(&mut self) -> Result<(), i32> {
        while let Some(&slot) = self.unposted.last()
            && let Operation::Arrival(buffer) = &mut self.operations[slot]
        {
            // SAFETY: the buffer is left alone until the slot completes, and outlives the endpoint.
            let started = unsafe {
                let room = Region::new(buffer.as_mut_ptr(), buffer.len());
                self.start(slot, Verb::Receive, room)
            };
            match started {
                Ok(()) => _ = self.unposted.pop(),
                Err(Failure::Post(error)) => return Err(error),
                Err(Failure::Register(error)) if self.receives == 1 => return Err(error),
                // Short of lockable memory, make do with the receives that are registered.
                Err(Failure::Register(_)) => {
                    self.unposted.pop();
                    self.release(slot);
                    self.receives -= 1;
                    self.profile.most_receives = self.receives;
                }
            }
        }
        Ok(())
    }
}
