//! Buffers for unmatched payload, reused so that steady traffic allocates nothing.

/// Idle buffers beyond this go back to the allocator.
const KEPT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Pool {
    /// Idle buffers, by size class.
    classes: Vec<Vec<Vec<u8>>>,
    kept: usize,
}

impl Pool {
    /// An empty buffer with room for `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let (class, capacity) = class_of(len);
        match self.classes.get_mut(class).and_then(Vec::pop) {
            Some(buffer) => {
                self.kept -= capacity;
                buffer
            }
            None => Vec::with_capacity(capacity),
        }
    }

    #[inline]
    pub fn give_back(&mut self, mut buffer: Vec<u8>) {
        let (class, capacity) = class_of(buffer.capacity());
        if self.kept + capacity > KEPT_BYTES {
            return;
        }
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        buffer.clear();
        self.kept += capacity;
        self.classes[class].push(buffer);
    }
}

/// Eight classes to each doubling, so that rounding up wastes an eighth at most.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let last = len.max(64) - 1;
    let shift = last.ilog2() as usize - 3;
    let steps = last >> shift;
    (shift * 8 + steps, (steps + 1) << shift)
}
