//! The buffers of the receives that a queue keeps posted.

use std::ptr;

use super::calls::Handle;

#[derive(Default)]
pub struct Inbox {
    pub tag: u64,
    pub mask: u64,
    /// Never resized, as the library holds pointers into it.
    lines: Vec<Line>,
    lines_each: usize,
    /// By buffer. Null unless it is posted.
    handles: Vec<Handle>,
    /// The last one to be emptied is the first to be posted again, while it is still in the cache.
    idle: Vec<usize>,
}

// SAFETY: the library ties no handle to a thread.
unsafe impl Send for Inbox {}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Inbox {
    pub fn new(tag: u64, mask: u64, count: usize, size: usize) -> Self {
        let lines_each = size.div_ceil(size_of::<Line>());
        Self {
            tag,
            mask,
            lines: vec![Line([0; 64]); count * lines_each],
            lines_each,
            handles: vec![ptr::null_mut(); count],
            idle: (0..count).rev().collect(),
        }
    }

    #[inline(always)]
    pub fn posted(&self) -> usize {
        self.handles.len() - self.idle.len()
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
    pub fn lend(&mut self, handle: Handle) {
        if let Some(index) = self.idle.pop() {
            self.handles[index] = handle;
        }
    }

    /// Takes back a buffer whose receive has finished, and shows up to `len` of its bytes.
    #[inline(always)]
    pub fn take_back(&mut self, index: usize, len: usize) -> &[u8] {
        self.handles[index] = ptr::null_mut();
        self.idle.push(index);
        let (start, size) = self.memory(index);
        // SAFETY: the index was checked above, and posting the buffer again needs `&mut self`.
        unsafe { std::slice::from_raw_parts(start, len.min(size)) }
    }

    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        self.handles
            .iter()
            .copied()
            .filter(|handle| !handle.is_null())
    }
}
