//! Picks the pipeline or a single copy for each peer and size, by timing real transfers. Which
//! is faster depends on the processor, on the caches that the two share, and on their load.
//!
//! Transfers that overlap cannot be timed apart, so each such burst keeps to one method.

use std::time::Instant;

/// A way to move a transfer whose two sides are both present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Pipeline,
    SingleCopy,
}

/// A trial must outlast the cold caches and untouched pages that follow a change of method.
const TRIAL_BURSTS: u32 = 3;
const TRIAL_BYTES: usize = 8 << 20;
/// From this size a trial is dear, so a clear loss in its second burst ends it.
const HUGE_BURST: usize = 8 << 20;
const CLEAR_LOSS: f32 = 1.25;
const FIRST_WAIT: u32 = 32;
const LONGEST_WAIT: u32 = 4096;
/// A burst that never pauses is cut off here, so that the method can still change.
const LONGEST_BURST: usize = 1 << 30;

/// The timings of one peer's transfers, and the choice that follows from them.
pub struct Chooser {
    /// What a single copy's time is multiplied by.
    handicap: f32,
    /// By the logarithm of the size.
    contests: Vec<Contest>,
    burst: Option<TimedBurst>,
}

struct TimedBurst {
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
    /// What the rival has moved in this trial.
    trial_bytes: usize,
}

impl Chooser {
    pub fn new(handicap: f32) -> Self {
        Self {
            handicap,
            contests: Vec::new(),
            burst: None,
        }
    }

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
            let bursts_to_warm = (TRIAL_BYTES >> self.contests.len()) as u32;
            self.contests
                .push(Contest::new(bursts_to_warm.max(TRIAL_BURSTS)));
        }
        let method = forced.unwrap_or_else(|| self.contests[class].method());
        let class = forced.is_none().then_some(class);
        self.burst = Some(TimedBurst {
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
        if let Some(TimedBurst {
            class: Some(class),
            method,
            start,
            bytes,
            ..
        }) = ended
        {
            let cost = start.elapsed().as_nanos() as f32 / bytes as f32;
            let handicap = if method == Method::SingleCopy {
                self.handicap
            } else {
                1.0
            };
            self.contests[class].record(cost * handicap, bytes);
        }
    }
}

impl Contest {
    fn new(wait: u32) -> Self {
        Self {
            leader: Method::Pipeline,
            leader_cost: f32::INFINITY,
            rival_cost: f32::INFINITY,
            bursts: 0,
            wait,
            trial_bytes: 0,
        }
    }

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
        self.trial_bytes += bytes;
        let has_lost = bytes >= HUGE_BURST
            && self.trial_bytes > bytes
            && self.rival_cost > CLEAR_LOSS * self.leader_cost;
        let is_over = self.bursts >= self.wait + TRIAL_BURSTS && self.trial_bytes >= TRIAL_BYTES;
        if !is_over && !has_lost {
            return;
        }
        let shortest_wait = FIRST_WAIT.max(4 * (self.bursts - self.wait));
        if self.rival_cost < self.leader_cost {
            (self.leader, self.leader_cost, self.wait) = (method, self.rival_cost, shortest_wait);
        } else {
            // The further behind the rival is, the more each trial costs.
            let factor = (2.0 * self.rival_cost / self.leader_cost) as u32;
            self.wait = self
                .wait
                .saturating_mul(factor)
                .min(LONGEST_WAIT)
                .max(shortest_wait);
        }
        (self.bursts, self.trial_bytes, self.rival_cost) = (0, 0, f32::INFINITY);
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
        let mut contest = Contest::new(TRIAL_BURSTS);
        assert!(single_copies(&mut contest, 10_000, 1.0, 3.0) < 80);
        assert!(single_copies(&mut contest, 20_000, 3.0, 1.0) > 15_000);
        assert_eq!(contest.leader, Method::SingleCopy);
    }

    #[test]
    fn one_slow_burst_does_not_unseat_the_leader() {
        let mut contest = Contest::new(TRIAL_BURSTS);
        single_copies(&mut contest, 2, 1.0, 2.0);
        single_copies(&mut contest, 12, 1000.0, 2.0);
        assert_eq!(contest.leader, Method::Pipeline);
    }

    #[test]
    fn two_huge_bursts_end_a_trial_only_if_they_clearly_lost() {
        for (cost, next) in [(2.0, Method::Pipeline), (1.1, Method::SingleCopy)] {
            let mut contest = Contest::new(1);
            contest.record(1.0, HUGE_BURST);
            for _ in 0..2 {
                assert_eq!(contest.method(), Method::SingleCopy);
                contest.record(cost, HUGE_BURST);
            }
            assert_eq!(contest.method(), next);
        }
    }

    #[test]
    fn overlapping_transfers_share_a_method() {
        let mut chooser = Chooser::new(1.0);
        for _ in 0..8 + TRIAL_BURSTS {
            let methods = [1 << 20, 4 << 20].map(|len| chooser.begin(len, None));
            assert_eq!(methods[0], methods[1]);
            chooser.end();
            chooser.end();
        }
        assert!(chooser.contests[20].wait >= FIRST_WAIT);
    }
}
