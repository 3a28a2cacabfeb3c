//! The memory of an operation that may outlast its call: where it lies, and what it holds.

use std::collections::HashMap;
use std::ops::Range;

use super::datatypes;
use crate::diagnose::check::{Id, blocks_meet};
use crate::openmpi::objects::buffer::{Data, Span};
use crate::openmpi::objects::datatype::Cursor;
use crate::openmpi::objects::memory::Memory;
use crate::openmpi::objects::object;

const CHUNK: usize = 16 << 10;
/// The C library gives no shorter block back to the system by itself.
const SHORTEST_UNMAPPED: usize = 64 << 10;
const MOST_VERDICTS: usize = 1 << 16;

/// A footprint is the bytes that some data covers. It is never empty.
///
/// It may hold a reference to a datatype, so drop it with the plugin's lock free.
pub struct Footprint {
    pub bounds: Range<usize>,
    shape: Shape,
}

enum Shape {
    Whole(Span),
    /// With the id of its datatype's layout.
    Scattered(Data, Id),
}

/// `Verdicts` remembers which footprints meet, as a code has the same ones at every step.
#[derive(Default)]
pub struct Verdicts(HashMap<([(Id, usize); 2], usize), bool>);

impl Footprint {
    pub fn of(data: Data, layout: Id) -> Option<Self> {
        let (bounds, shape) = match data.span() {
            _ if data.len() == 0 => return None,
            Some(span) => {
                let start = span.start().addr();
                (start..start.wrapping_add(span.len), Shape::Whole(span))
            }
            None => {
                // SAFETY: the data's datatype is alive. Dropping releases it.
                unsafe { object::retain(data.datatype().cast()) };
                (datatypes::bounds(data), Shape::Scattered(data, layout))
            }
        };
        Some(Self { bounds, shape })
    }

    /// `None` for a device's memory, and for memory that has been given back to the system.
    pub fn checksum(&self) -> Option<u32> {
        let data = match self.shape {
            Shape::Whole(span) => return is_mapped(span).then(|| crc32fast::hash(span.bytes())),
            Shape::Scattered(data, _) => Some(data).filter(|it| it.memory() == Memory::Host)?,
        };
        let (mut cursor, mut sum) = (Cursor::new(data), crc32fast::Hasher::new());
        let mut room = vec![0; data.len().min(CHUNK)];
        for offset in (0..data.len()).step_by(CHUNK) {
            let part = &mut room[..CHUNK.min(data.len() - offset)];
            cursor.pack(offset, part);
            sum.update(part);
        }
        Some(sum.finalize())
    }

    /// All that decides its blocks, but for where they start.
    fn form(&self) -> (Id, usize) {
        match self.shape {
            Shape::Whole(span) => (Id(0), span.len),
            Shape::Scattered(data, layout) => (layout, data.count()),
        }
    }

    fn blocks(&self) -> Option<Vec<Range<usize>>> {
        match self.shape {
            Shape::Whole(_) => Some([self.bounds.clone()].into()),
            Shape::Scattered(data, _) => datatypes::blocks(data),
        }
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        if let Shape::Scattered(data, _) = self.shape {
            // SAFETY: `of` retained it.
            unsafe { object::release(data.datatype().cast()) };
        }
    }
}

fn is_mapped(span: Span) -> bool {
    // SAFETY: asking has no conditions.
    let skew = span.start().addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = span.start().wrapping_sub(skew).cast();
    // SAFETY: this call changes nothing, and fails for a range that is not all mapped.
    span.len < SHORTEST_UNMAPPED
        || unsafe { libc::msync(start, span.len + skew, libc::MS_ASYNC) } == 0
}

impl Verdicts {
    /// Of two whose bounds meet.
    pub fn meet(&mut self, one: &Footprint, other: &Footprint) -> bool {
        if let (Shape::Whole(_), Shape::Whole(_)) = (&one.shape, &other.shape) {
            return true;
        }
        if self.0.len() == MOST_VERDICTS {
            self.0.clear();
        }
        let distance = one.bounds.start.wrapping_sub(other.bounds.start);
        let compare = || Some(blocks_meet(&one.blocks()?, &other.blocks()?));
        let verdict = self.0.entry(([one.form(), other.form()], distance));
        *verdict.or_insert_with(|| compare().unwrap_or(false))
    }
}
