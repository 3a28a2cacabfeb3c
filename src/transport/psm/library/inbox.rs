//! The buffers of the receives that a queue keeps posted.

use std::collections::VecDeque;

use super::calls::Handle;

#[derive(Default)]
pub struct Inbox {
    pub tag: u64,
    pub mask: u64,
    /// Only its spare capacity is used, so that a buffer takes no memory until it is written.
    lines: Vec<Line>,
    lines_each: usize,
    /// The buffers that the library has, oldest first.
    posted: VecDeque<(usize, Handle)>,
    /// The last one to be emptied is the first to be posted again, while it is still in the cache.
    idle: Vec<usize>,
}

// SAFETY: the library ties no handle to a thread.
unsafe impl Send for Inbox {}

#[repr(C, align(64))]
struct Line([u8; 64]);

impl Inbox {
    pub fn new(tag: u64, mask: u64, count: usize, size: usize) -> Self {
        let lines_each = size.div_ceil(size_of::<Line>());
        Self {
            tag,
            mask,
            lines: Vec::with_capacity(count * lines_each),
            lines_each,
            posted: VecDeque::with_capacity(count),
            idle: (0..count).rev().collect(),
        }
    }

    #[inline(always)]
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<Handle> {
        self.posted.front().map(|&(_, handle)| handle)
    }

    #[inline(always)]
    pub fn next_idle(&self) -> Option<usize> {
        self.idle.last().copied()
    }

    /// Makes no reference, since the library may be writing to the buffers on either side.
    #[inline(always)]
    pub fn memory(&mut self, index: usize) -> (*mut u8, usize) {
        let start = self
            .lines
            .as_mut_ptr()
            .wrapping_add(index * self.lines_each);
        (start.cast(), self.lines_each * size_of::<Line>())
    }

    /// Notes that the library has the buffer of `next_idle`.
    #[inline(always)]
    pub fn lend(&mut self, index: usize, handle: Handle) {
        self.idle.pop();
        self.posted.push_back((index, handle));
    }

    /// Takes back a buffer, and shows what is in it.
    ///
    /// # Safety
    /// Its receive must have finished, having stored `len` bytes.
    #[inline(always)]
    pub unsafe fn take_back(&mut self, index: usize, len: usize) -> &[u8] {
        match self.posted.front() {
            Some(&(oldest, _)) if oldest == index => _ = self.posted.pop_front(),
            _ => self.remove_overtaker(index),
        }
        self.idle.push(index);
        let (start, size) = self.memory(index);
        // SAFETY: the caller vouches for the bytes, and posting the buffer again needs `&mut self`.
        unsafe { std::slice::from_raw_parts(start, len.min(size)) }
    }

    #[cold]
    fn remove_overtaker(&mut self, index: usize) {
        let place = self.posted.iter().position(|posted| posted.0 == index);
        self.posted
            .remove(place.expect("the library returns only what it was given"));
    }

    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        self.posted.iter().map(|&(_, handle)| handle)
    }
}
