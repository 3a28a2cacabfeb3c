//! Every size and choice that depends on the processor or on the number of ranks.

use std::time::Duration;

use super::layout::{BOUNCE_BUFFERS, FRAGMENT_LEN, MOST_CELLS};
use crate::engine::Limits;
use crate::sys::copy;
use crate::transport::Opening;

/// Below this, a system call costs more than a second copy.
pub const SMALLEST_TRANSFER: usize = 32 << 10;

/// The sizes and choices that suit this processor and number of ranks.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub limits: Limits,
    pub is_oversubscribed: bool,
    /// In each ring that we read.
    pub cells: usize,
    pub staging_len: usize,
    /// Less than this is as quick through the staging area, which holds more of it.
    pub shortest_bounced: usize,
    /// The bounce buffers that we give each link. Any more would leave the cache before the reply.
    pub bounces_per_link: usize,
    /// Whether to time cache misses, and send payload for a distant core through memory.
    pub measures_distance: bool,
    /// With this much on its way to us, it is stored past the cache.
    pub flood: usize,
    /// `None` chooses by timing.
    pub single_copy: Option<bool>,
    /// How many times faster single copies must prove, to be chosen.
    pub single_copy_handicap: f32,
    /// How long a peer that holds us up must be away before we wake its helper.
    pub absence: Duration,
}

impl Tuning {
    pub fn choose(opening: &Opening<'_>) -> Self {
        let (ranks, is_oversubscribed) = (opening.local_ranks as usize, opening.is_oversubscribed);
        let is_amd = copy::is_amd();
        // Ranks that share a core cannot overlap two copies, and timing would measure the scheduler.
        let single_copy = (opening.settings.single_copy).or(is_oversubscribed.then_some(true));
        // On AMD processors, lines that have left the reader's own caches are the quickest to write
        // again, which favours a large staging area. On a Xeon it must fit the core's own cache.
        // Many ranks would rather have the memory, and those that share a core its cache.
        let (fewest_sharers, shortest_bounced) = match (is_oversubscribed, is_amd) {
            (true, true) => (32, usize::MAX),
            (true, false) => (128, usize::MAX),
            (false, true) => (16, 1 << 10),
            (false, false) => (64, 8 << 10),
        };
        Self {
            limits: Limits {
                short: 16 << 10,
                fragment: FRAGMENT_LEN,
                // A handshake costs ranks that share a core two turns on it, which is more than a
                // second copy. With very many of them, the memory for copies counts for more.
                eager: match is_oversubscribed && ranks > 32 && single_copy == Some(true) {
                    true => SMALLEST_TRANSFER - 1,
                    false => 256 << 10,
                },
            },
            is_oversubscribed,
            // The rings of a host take memory by the square of its ranks.
            cells: ((16 << 10) / ranks.max(1).next_power_of_two()).clamp(128, MOST_CELLS),
            staging_len: (32 << 20) / ranks.clamp(fewest_sharers, 128),
            shortest_bounced,
            bounces_per_link: (BOUNCE_BUFFERS / ranks.max(1)).clamp(8, 16),
            measures_distance: is_amd && !is_oversubscribed,
            // The two buffers then nearly fill an EPYC die's cache. Storing past it saves a quarter
            // of the time with 32 MiB arriving, but adds two thirds with 4 to 8 MiB.
            flood: if is_amd { 12 << 20 } else { usize::MAX },
            single_copy,
            // On an EPYC they win by a few percent at best. The pipeline can win twofold, but
            // needs both directions, and any timing there is upset when a core moves.
            single_copy_handicap: if is_amd { 1.5 } else { 1.0 },
            // A rank that has merely lost its core will poll again by itself.
            absence: Duration::from_micros(if is_oversubscribed { 1000 } else { 15 }),
        }
    }
}
