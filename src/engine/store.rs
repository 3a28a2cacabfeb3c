//! Holds the payload of unexpected messages, end to end in chunks of mapped memory.
//!
//! The heap would round each message up, fault its pages in again for every burst, and keep them
//! from the system afterwards. Here a message may span chunks, so nothing is wasted at any size,
//! and an empty chunk waits for the next burst before it is unmapped.

use std::collections::VecDeque;
use std::time::Duration;

use memmap2::{MmapMut, MmapOptions};
use slab::Slab;

use crate::sys::copy::Stores;

const SMALLEST_CHUNK: usize = 4 << 10;
const LARGEST_CHUNK: usize = 256 << 10;

/// With this much held, payload would only push other data out of the cache before it is read.
const PAST_CACHE_FROM: usize = 12 << 20;

/// Longer payload starts on a cache line, which makes it quicker to copy.
const ALIGNED_FROM: usize = 4 << 10;

/// Where a payload starts. Its owner knows its length.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    chunk: u32,
    offset: u32,
}

/// The system refused to map memory.
#[derive(Debug)]
pub struct OutOfMemory;

/// The chunks that hold unexpected payload, and the spare ones.
pub struct Store {
    chunks: Slab<Chunk>,
    chunk_len: usize,
    /// Where the next payload goes.
    end: Span,
    /// Empty chunks, each with the time when it was last used. The latest is at the back.
    spare: VecDeque<(MmapMut, Duration)>,
    live: usize,
    now: Duration,
}

struct Chunk {
    bytes: MmapMut,
    /// The bytes of payload in it.
    live: usize,
    /// Where a payload that runs past its end goes on.
    next: u32,
}

impl Store {
    pub fn new(limit: usize) -> Self {
        let chunk_len = (limit / 256).clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        let chunk_len = chunk_len.next_power_of_two();
        Self {
            chunks: Slab::new(),
            chunk_len,
            end: Span {
                chunk: u32::MAX,
                offset: chunk_len as u32,
            },
            spare: VecDeque::new(),
            live: 0,
            now: Duration::ZERO,
        }
    }

    pub fn mapped_bytes(&self) -> usize {
        self.chunks.len() * self.chunk_len + self.spare_bytes()
    }

    pub fn spare_bytes(&self) -> usize {
        self.spare.len() * self.chunk_len
    }

    /// What moving all the payload would free. A chunk at each end is always partly empty.
    pub fn scattered_bytes(&self) -> usize {
        (self.chunks.len().saturating_sub(2) * self.chunk_len).saturating_sub(self.live)
    }

    #[inline]
    pub fn allocate(&mut self, len: usize) -> Result<Span, OutOfMemory> {
        let offset = match len {
            ..ALIGNED_FROM => self.end.offset,
            _ => self.end.offset.next_multiple_of(64),
        };
        let span = Span { offset, ..self.end };
        match self.chunks.get_mut(span.chunk as usize) {
            Some(chunk) if len <= self.chunk_len - offset as usize => {
                chunk.live += len;
                self.end.offset = offset + len as u32;
                self.live += len;
                Ok(span)
            }
            _ => self.allocate_across(span, len),
        }
    }

    #[inline(never)]
    fn allocate_across(&mut self, mut span: Span, len: usize) -> Result<Span, OutOfMemory> {
        let first = self.chunk_len - span.offset as usize;
        let mut left = len - first;
        let count = left.div_ceil(self.chunk_len);
        while self.spare.len() < count {
            let bytes = self.map_chunk()?;
            self.spare.push_front((bytes, self.now));
        }
        for (bytes, _) in self.spare.drain(self.spare.len() - count..).rev() {
            let live = left.min(self.chunk_len);
            let next = u32::MAX;
            let id = self.chunks.insert(Chunk { bytes, live, next }) as u32;
            if let Some(last) = self.chunks.get_mut(self.end.chunk as usize) {
                last.next = id;
            }
            if left == len {
                (span.chunk, span.offset) = (id, 0);
            }
            (self.end.chunk, self.end.offset) = (id, live as u32);
            left -= live;
        }
        if first > 0 {
            self.chunks[span.chunk as usize].live += first;
        }
        self.live += len;
        Ok(span)
    }

    fn map_chunk(&self) -> Result<MmapMut, OutOfMemory> {
        let mut options = MmapOptions::new();
        // One call is cheaper than a fault for each page, but most ranks never fill the first.
        if !self.chunks.is_empty() {
            options.populate();
        }
        options.len(self.chunk_len).map_anon().or(Err(OutOfMemory))
    }

    /// How a payload of this length is best copied, into the store or out of it.
    #[inline]
    pub fn stores(&self, len: usize) -> Stores {
        match len >= ALIGNED_FROM && self.live >= PAST_CACHE_FROM {
            true => Stores::PastCache,
            false => Stores::Cached,
        }
    }

    /// Stores `bytes` from `offset` on in the payload.
    #[inline]
    pub fn write(&mut self, span: Span, offset: usize, mut bytes: &[u8]) {
        let (mut id, mut at) = (span.chunk, span.offset as usize + offset);
        let stores = self.stores(bytes.len());
        while !bytes.is_empty() {
            let chunk = &mut self.chunks[id as usize];
            let room = chunk.bytes.get_mut(at..).unwrap_or_default();
            let (part, rest) = bytes.split_at(room.len().min(bytes.len()));
            stores.copy(&mut room[..part.len()], part);
            (id, at, bytes) = (chunk.next, at.saturating_sub(self.chunk_len), rest);
        }
    }

    /// Gives the payload's first `len` bytes to `take`, in parts, each with its offset.
    #[inline]
    pub fn read(&self, span: Span, len: usize, mut take: impl FnMut(usize, &[u8])) {
        let (mut id, mut at, mut done) = (span.chunk, span.offset as usize, 0);
        while done < len {
            let chunk = &self.chunks[id as usize];
            let part = (len - done).min(self.chunk_len - at);
            take(done, &chunk.bytes[at..][..part]);
            (id, at, done) = (chunk.next, 0, done + part);
        }
    }

    #[inline]
    pub fn free(&mut self, span: Span, len: usize) {
        self.live -= len;
        let (mut id, mut at, mut left) = (span.chunk, span.offset as usize, len);
        while left > 0 {
            let chunk = &mut self.chunks[id as usize];
            let (part, next) = (left.min(self.chunk_len - at), chunk.next);
            chunk.live -= part;
            match chunk.live {
                // Starting again keeps light traffic in the same few cache lines.
                0 if id == self.end.chunk => self.end.offset = 0,
                0 => self.retire(id),
                _ => {}
            }
            (id, at, left) = (next, 0, left - part);
        }
    }

    #[inline(never)]
    fn retire(&mut self, id: u32) {
        let bytes = self.chunks.remove(id as usize).bytes;
        self.spare.push_back((bytes, self.now));
    }

    /// Moves a payload to the end, unless its chunks are nearly full. Doing that for every
    /// payload, oldest first, empties the others one after another.
    pub fn repack(&mut self, span: &mut Span, len: usize) {
        let (mut id, mut left, mut is_dense) = (span.chunk, span.offset as usize + len, true);
        while len > 0 && left > 0 {
            let chunk = &self.chunks[id as usize];
            is_dense &= chunk.live >= self.chunk_len - self.chunk_len / 64;
            (id, left) = (chunk.next, left.saturating_sub(self.chunk_len));
        }
        if !is_dense && let Ok(new) = self.allocate(len) {
            self.copy(*span, new, len);
            self.free(std::mem::replace(span, new), len);
        }
    }

    /// Copies from chunk to chunk. Memory may be short, and a heap that runs out ends the process.
    fn copy(&mut self, mut from: Span, mut to: Span, mut left: usize) {
        while left > 0 {
            let (at, into) = (from.offset as usize, to.offset as usize);
            let part = left.min(self.chunk_len - at.max(into));
            let (source, target) = (from.chunk as usize, to.chunk as usize);
            if source == target {
                self.chunks[source].bytes.copy_within(at..at + part, into);
            } else if let Some((source, target)) = self.chunks.get2_mut(source, target) {
                target.bytes[into..][..part].copy_from_slice(&source.bytes[at..][..part]);
            }
            (from, to, left) = (
                self.advance(from, part),
                self.advance(to, part),
                left - part,
            );
        }
    }

    /// The place `len` bytes on, which must not lie beyond the end of this chunk.
    fn advance(&self, Span { chunk, offset }: Span, len: usize) -> Span {
        let (chunk, offset) = match offset as usize + len == self.chunk_len {
            true => (self.chunks[chunk as usize].next, 0),
            false => (chunk, offset + len as u32),
        };
        Span { chunk, offset }
    }

    /// Unmaps spare chunks, up to about this many bytes.
    pub fn trim(&mut self, bytes: usize) {
        let count = bytes.div_ceil(self.chunk_len).min(self.spare.len());
        self.spare.drain(..count);
    }

    /// Unmaps the chunks that have been empty for `idle`.
    pub fn expire(&mut self, now: Duration, idle: Duration) {
        self.now = now;
        let count = (self.spare).partition_point(|&(_, used_at)| used_at + idle <= now);
        self.spare.drain(..count);
    }

    /// Whether the system would give this much more. No page is touched.
    pub fn could_grow_by(&self, bytes: usize) -> bool {
        let bytes = bytes.saturating_sub(self.spare_bytes());
        bytes == 0 || MmapMut::map_anon(bytes).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn put(store: &mut Store, rng: &mut fastrand::Rng, len: usize) -> (Span, Vec<u8>) {
        let mut bytes = vec![0; len];
        rng.fill(&mut bytes);
        let (span, cut) = (store.allocate(len).unwrap(), rng.usize(..=len));
        store.write(span, 0, &bytes[..cut]);
        store.write(span, cut, &bytes[cut..]);
        (span, bytes)
    }

    fn take(store: &mut Store, (span, expected): (Span, Vec<u8>)) {
        let mut bytes = Vec::new();
        store.read(span, expected.len(), |offset, part| {
            assert_eq!(offset, bytes.len());
            bytes.extend_from_slice(part);
        });
        assert!(bytes == expected);
        store.free(span, expected.len());
    }

    #[test]
    fn payload_of_any_size_survives_any_order_and_repacking() {
        for seed in 0..40 {
            let (mut rng, mut store) = (fastrand::Rng::with_seed(seed), Store::new(0));
            let mut held = Vec::new();
            for _ in 0..600 {
                let len = [0, 4096, rng.usize(..100), rng.usize(..10_000)][rng.usize(..4)];
                match rng.u8(..100) {
                    0 => held.iter_mut().for_each(|(span, bytes): &mut (_, Vec<_>)| {
                        store.repack(span, bytes.len());
                    }),
                    1..50 if !held.is_empty() => {
                        take(&mut store, held.remove(rng.usize(..held.len())));
                    }
                    _ => held.push(put(&mut store, &mut rng, len)),
                }
            }
            held.into_iter().for_each(|one| take(&mut store, one));
            assert_eq!((store.live, store.chunks.len()), (0, 1));
        }
    }

    #[test]
    fn empty_chunks_serve_the_next_burst_until_they_expire() {
        let (mut rng, mut store) = (fastrand::Rng::with_seed(0), Store::new(0));
        for round in 0..5 {
            store.expire(SECOND / 2 * round, SECOND);
            assert_eq!(store.mapped_bytes() > 0, round > 0);
            let held = Vec::from_iter((0..100).map(|_| put(&mut store, &mut rng, 1024)));
            held.into_iter().for_each(|one| take(&mut store, one));
            assert_eq!(store.mapped_bytes(), 100 << 10);
        }
        store.expire(SECOND * 3, SECOND);
        assert_eq!(store.mapped_bytes(), SMALLEST_CHUNK);
    }
}
