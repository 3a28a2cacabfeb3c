//! The buffers of the receives that a queue keeps posted.

use std::ptr;

use super::calls::{Handle, Tag};

/// As many as a byte can number, so that no index needs a check.
pub const INBOX_BUFFERS: usize = 256;

/// Each holds any packet. They lie a line less than 8 KiB apart, and so in different cache sets.
pub const INBOX_BYTES: usize = 8128;

/// Buffers of one size, each either idle or lent to the library.
pub struct Inbox {
    pub tag: Tag,
    pub mask: Tag,
    /// Only its spare capacity is used, so that a buffer takes no memory until it is written.
    buffers: Vec<Buffer>,
    posted: usize,
    /// A ring of the buffers that the library has, starting at `oldest`.
    order: [u8; INBOX_BUFFERS],
    oldest: u8,
    /// A stack with its top at `posted`. The last buffer to be emptied is the first to be posted
    /// again, while it is still in the cache.
    idle: [u8; INBOX_BUFFERS],
    requests: [Handle; INBOX_BUFFERS],
}

// SAFETY: the library ties no handle to a thread.
unsafe impl Send for Inbox {}

#[repr(C, align(64))]
struct Buffer([u8; INBOX_BYTES]);

impl Default for Inbox {
    fn default() -> Self {
        Self::new(Tag::default(), Tag::default())
    }
}

impl Inbox {
    pub fn new(tag: Tag, mask: Tag) -> Self {
        Self {
            tag,
            mask,
            buffers: Vec::with_capacity(INBOX_BUFFERS),
            posted: 0,
            order: [0; INBOX_BUFFERS],
            oldest: 0,
            idle: std::array::from_fn(|index| index as u8),
            requests: [ptr::null_mut(); INBOX_BUFFERS],
        }
    }

    #[inline(always)]
    pub fn posted(&self) -> usize {
        self.posted
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<Handle> {
        (self.posted > 0).then(|| self.requests[usize::from(self.at(0))])
    }

    /// Call it only while fewer than all are posted.
    #[inline(always)]
    pub fn next_idle(&self) -> u8 {
        self.idle[self.posted]
    }

    /// Makes no reference, since the library may be writing to the buffers on either side.
    #[inline(always)]
    pub fn memory(&mut self, index: u8) -> (*mut u8, u32) {
        let start = self.buffers.as_mut_ptr().wrapping_add(index.into());
        (start.cast(), INBOX_BYTES as u32)
    }

    /// Notes that the library has the buffer of `next_idle`.
    #[inline(always)]
    pub fn lend(&mut self, index: u8, request: Handle) {
        self.order[self.place(self.posted)] = index;
        self.requests[usize::from(index)] = request;
        self.posted += 1;
    }

    /// Takes back a buffer, and shows what is in it.
    ///
    /// # Safety
    /// Its receive must have finished, having stored `len` bytes.
    #[inline(always)]
    pub unsafe fn take_back(&mut self, index: u8, len: usize) -> &[u8] {
        if self.at(0) != index {
            self.make_oldest(index);
        }
        self.oldest = self.oldest.wrapping_add(1);
        self.posted -= 1;
        self.idle[self.posted % INBOX_BUFFERS] = index;
        // SAFETY: the caller vouches for the bytes, and posting the buffer again needs `&mut self`.
        unsafe { std::slice::from_raw_parts(self.memory(index).0, len) }
    }

    /// For a receive that has finished before older ones.
    #[cold]
    fn make_oldest(&mut self, index: u8) {
        let age = (0..self.posted).find(|&age| self.at(age) == index);
        for age in (0..age.expect("the library returns only what it was given")).rev() {
            let (older, newer) = (self.place(age), self.place(age + 1));
            self.order.swap(older, newer);
        }
    }

    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        (0..self.posted).map(|age| self.requests[usize::from(self.at(age))])
    }

    /// The buffer that was posted after `count` others that the library still has.
    #[inline(always)]
    fn at(&self, count: usize) -> u8 {
        self.order[self.place(count)]
    }

    #[inline(always)]
    fn place(&self, count: usize) -> usize {
        self.oldest.wrapping_add(count as u8).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receives_keep_their_order_whichever_finish_first() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut inbox, mut posted) = (Inbox::default(), Vec::new());
        for request in 1..20_000 {
            match posted.is_empty() || posted.len() < INBOX_BUFFERS && random.u8(..9) < 5 {
                true => {
                    let index = inbox.next_idle();
                    assert!(posted.iter().all(|&(other, _)| other != index));
                    posted.push((index, ptr::without_provenance_mut(request)));
                    inbox.lend(index, ptr::without_provenance_mut(request));
                }
                false => {
                    let (index, _) = posted.remove(random.usize(..posted.len().min(4)));
                    // SAFETY: no byte is shown.
                    unsafe { inbox.take_back(index, 0) };
                }
            }
            assert_eq!(inbox.oldest(), posted.first().map(|it| it.1));
        }
        assert!(posted.len() > 200 && inbox.handles().eq(posted.iter().map(|it| it.1)));
    }
}
