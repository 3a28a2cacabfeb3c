//! Every size and choice that depends on the processor or on the number of ranks.

use std::time::Duration;

use super::layout::{BOUNCE_BUFFERS, FRAGMENT_LEN, MOST_CELLS};
use super::slot::CopyMode;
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
    /// How large transfers start. `None` chooses by timing.
    pub mode: Option<CopyMode>,
    /// How many times faster single copies must prove, to be chosen.
    pub single_copy_handicap: f32,
    /// How long a peer that holds us up must be away before we wake its helper.
    pub absence: Duration,
    /// No transfer goes on without its peer sooner than this.
    pub least_stall: Duration,
}

impl Tuning {
    pub fn choose(opening: &Opening<'_>) -> Self {
        let (ranks, is_oversubscribed) = (opening.local_ranks as usize, opening.is_oversubscribed);
        let is_amd = copy::is_amd();
        let is_throng = is_oversubscribed && ranks > 32;
        let mode = match opening.settings.single_copy {
            Some(true) => Some(CopyMode::Push),
            Some(false) => Some(CopyMode::StageOnly),
            // Where ranks share a core, timing would measure the scheduler. They cannot overlap two
            // copies, but on an EPYC those still take a third less than the kernel's one.
            None if is_oversubscribed && is_amd && !is_throng => Some(CopyMode::Stage),
            None => is_oversubscribed.then_some(CopyMode::Push),
        };
        // On AMD processors, lines that have left the reader's own caches are the quickest to write
        // again, which favours a large staging area. On a Xeon it must fit the core's own cache.
        // Many ranks would rather have the memory, and those that share a core its cache.
        let (fewest_sharers, shortest_bounced) = match (is_oversubscribed, is_amd) {
            (true, true) => (32, usize::MAX),
            (true, false) => (128, usize::MAX),
            (false, true) if copy::is_slow_to_start() => (16, 128),
            (false, true) => (16, 1 << 10),
            (false, false) => (64, 8 << 10),
        };
        Self {
            limits: Limits {
                short: if copy::is_slow_to_start() {
                    FRAGMENT_LEN
                } else {
                    16 << 10
                },
                fragment: FRAGMENT_LEN,
                // A handshake costs ranks that share a core two turns on it, which is more than a
                // second copy. With very many of them, the memory for copies counts for more.
                eager: match is_throng && mode == Some(CopyMode::Push) {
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
            mode,
            // On an EPYC they win by a few percent at best. The pipeline can win twofold, but
            // needs both directions, and any timing there is upset when a core moves.
            single_copy_handicap: if is_amd { 1.5 } else { 1.0 },
            // A rank that has merely lost its core will poll again by itself.
            absence: Duration::from_micros(if is_oversubscribed { 1000 } else { 15 }),
            least_stall: Duration::from_millis(if is_oversubscribed { 2 } else { 0 }),
        }
    }
}
