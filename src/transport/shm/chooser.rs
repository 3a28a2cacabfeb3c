//! Picks the pipeline or a single copy for each peer and size, by timing real transfers. Which
//! is faster depends on the processor, on the caches that the two share, and on their load.
//!
//! Transfers that overlap cannot be timed apart, so each such burst keeps to one method.

use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Pipeline,
    SingleCopy,
}

/// The first burst after a change of method meets cold caches, so a trial has more than one.
const TRIAL: u32 = 3;
/// From this size caches matter little and a trial is dear, so one clear loss ends it.
const HUGE_BURST: usize = 4 << 20;
const CLEAR_LOSS: f32 = 1.25;
const FIRST_WAIT: u32 = 32;
const LONGEST_WAIT: u32 = 4096;
/// A burst that never pauses is cut off here, so that the method can still change.
const LONGEST_BURST: usize = 1 << 30;

#[derive(Default)]
pub struct Chooser {
    /// By the logarithm of the size.
    contests: Vec<Contest>,
    burst: Option<Burst>,
}

struct Burst {
    /// `None` if it cannot be trusted as a sample.
    class: Option<usize>,
    method: Method,
    start: Instant,
    bytes: usize,
    open: usize,
}

#[derive(Clone)]
struct Contest {
    leader: Method,
    /// Nanoseconds per byte. Delays only ever add, so these lean to the lowest seen.
    leader_cost: f32,
    rival_cost: f32,
    /// Bursts since the last trial ended, and how many the leader gets before the next.
    bursts: u32,
    wait: u32,
}

impl Chooser {
    pub fn begin(&mut self, len: usize, forced: Option<Method>) -> Method {
        if let Some(burst) = &mut self.burst {
            burst.bytes += len;
            burst.open += 1;
            if forced.is_some_and(|method| method != burst.method) {
                burst.class = None;
            }
            let leader = burst.class.map(|class| self.contests[class].leader);
            if let Some(leader) = leader.filter(|_| burst.bytes - len > LONGEST_BURST) {
                (burst.method, burst.class) = (leader, None);
            }
            return forced.unwrap_or(burst.method);
        }
        let class = len.max(1).ilog2() as usize;
        while self.contests.len() <= class {
            // A program may make only a few huge transfers. They fit no cache, and it is likely to
            // be sending too, so that a second copy finds no idle core.
            let leader = match self.contests.len() >= HUGE_BURST.ilog2() as usize {
                true => Method::SingleCopy,
                false => Method::Pipeline,
            };
            self.contests.push(Contest {
                leader,
                ..Contest::default()
            });
        }
        let method = forced.unwrap_or_else(|| self.contests[class].method());
        let class = forced.is_none().then_some(class);
        self.burst = Some(Burst {
            class,
            method,
            start: Instant::now(),
            bytes: len,
            open: 1,
        });
        method
    }

    pub fn end(&mut self) {
        let ended = self.burst.take_if(|burst| {
            burst.open -= 1;
            burst.open == 0
        });
        if let Some(Burst {
            class: Some(class),
            start,
            bytes,
            ..
        }) = ended
        {
            let cost = start.elapsed().as_nanos() as f32 / bytes as f32;
            self.contests[class].record(cost, bytes);
        }
    }
}

impl Contest {
    fn method(&self) -> Method {
        match (self.bursts < self.wait, self.leader) {
            (true, leader) => leader,
            (false, Method::Pipeline) => Method::SingleCopy,
            (false, Method::SingleCopy) => Method::Pipeline,
        }
    }

    fn record(&mut self, cost: f32, bytes: usize) {
        let method = self.method();
        self.bursts += 1;
        if method == self.leader {
            self.leader_cost = cost.min(self.leader_cost * 1.05);
            return;
        }
        self.rival_cost = cost.min(self.rival_cost);
        let has_lost = bytes >= HUGE_BURST && self.rival_cost > CLEAR_LOSS * self.leader_cost;
        if self.bursts < self.wait + TRIAL && !has_lost {
            return;
        }
        if self.rival_cost < self.leader_cost {
            (self.leader, self.leader_cost, self.wait) = (method, self.rival_cost, FIRST_WAIT);
        } else {
            // The further behind the rival is, the more each trial costs.
            let factor = (2.0 * self.rival_cost / self.leader_cost) as u32;
            self.wait = self
                .wait
                .saturating_mul(factor)
                .clamp(FIRST_WAIT, LONGEST_WAIT);
        }
        (self.bursts, self.rival_cost) = (0, f32::INFINITY);
    }
}

impl Default for Contest {
    fn default() -> Self {
        Self {
            leader: Method::Pipeline,
            leader_cost: f32::INFINITY,
            rival_cost: f32::INFINITY,
            bursts: 0,
            wait: TRIAL,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `bursts` at the given costs, and returns how many went by single copy.
    fn single_copies(
        contest: &mut Contest,
        bursts: usize,
        pipeline: f32,
        single_copy: f32,
    ) -> usize {
        let mut count = 0;
        for _ in 0..bursts {
            let is_single = contest.method() == Method::SingleCopy;
            contest.record(if is_single { single_copy } else { pipeline }, 1 << 20);
            count += usize::from(is_single);
        }
        count
    }

    #[test]
    fn the_faster_method_gets_nearly_all_and_a_change_is_noticed() {
        let mut contest = Contest::default();
        assert!(single_copies(&mut contest, 10_000, 1.0, 3.0) < 30);
        assert!(single_copies(&mut contest, 20_000, 3.0, 1.0) > 15_000);
        assert_eq!(contest.leader, Method::SingleCopy);
    }

    #[test]
    fn one_slow_burst_does_not_unseat_the_leader() {
        let mut contest = Contest::default();
        single_copies(&mut contest, 2, 1.0, 2.0);
        single_copies(&mut contest, 4, 1000.0, 2.0);
        assert_eq!(contest.leader, Method::Pipeline);
    }

    #[test]
    fn one_huge_burst_ends_a_trial_only_if_it_clearly_lost() {
        for (cost, next) in [(2.0, Method::Pipeline), (1.1, Method::SingleCopy)] {
            let mut contest = Contest::default();
            (0..TRIAL).for_each(|_| contest.record(1.0, HUGE_BURST));
            assert_eq!(contest.method(), Method::SingleCopy);
            contest.record(cost, HUGE_BURST);
            assert_eq!(contest.method(), next);
        }
    }

    #[test]
    fn the_first_huge_transfer_is_a_single_copy() {
        assert_eq!(Chooser::default().begin(18 << 20, None), Method::SingleCopy);
        assert_eq!(Chooser::default().begin(1 << 20, None), Method::Pipeline);
    }

    #[test]
    fn overlapping_transfers_share_a_method() {
        let mut chooser = Chooser::default();
        for _ in 0..2 * TRIAL {
            let methods = [1 << 20, 4 << 20].map(|len| chooser.begin(len, None));
            assert_eq!(methods[0], methods[1]);
            chooser.end();
            chooser.end();
        }
        assert!(chooser.contests[20].wait >= FIRST_WAIT);
    }
}
