//! The receives that are kept posted for packets, whoever sends them.

use super::Task;
use super::endpoint::{Endpoint, Verb};
use crate::region::Region;

pub struct Inbox {
    buffers: Vec<Vec<u8>>,
    /// The buffers that the provider does not have.
    idle: Vec<usize>,
    packet_size: usize,
}

impl Inbox {
    pub fn new(packet_size: usize) -> Self {
        Self {
            buffers: Vec::new(),
            idle: Vec::new(),
            packet_size,
        }
    }

    pub fn grow_to(&mut self, count: usize) {
        while self.buffers.len() < count {
            self.idle.push(self.buffers.len());
            self.buffers.push(vec![0; self.packet_size]);
        }
    }

    /// Takes back a buffer whose receive has completed, and shows what is in it.
    #[inline]
    pub fn take(&mut self, index: usize, len: usize) -> &[u8] {
        self.idle.push(index);
        self.buffers[index].get(..len).unwrap_or_default()
    }

    /// Posts the idle buffers. Any that are refused wait for the next call.
    #[inline]
    pub fn refill(&mut self, endpoint: &mut Endpoint<Task>) {
        while let Some(&index) = self.idle.last() {
            let buffer = &mut self.buffers[index];
            // SAFETY: the buffer is left alone until `take`, and the inbox outlives the endpoint.
            let posted = unsafe {
                let space = Region::new(buffer.as_mut_ptr(), buffer.len());
                endpoint.post(Verb::Receive, space, Task::Arrival(index))
            };
            if posted.is_err() {
                return;
            }
            self.idle.pop();
        }
    }
}
