//! Learns whether this rank has a core to itself, which the launcher does not always know.

use std::time::{Duration, Instant};

use crate::settings::{Settings, Wait};

/// Waking takes up to 200 µs, which this keeps to a few hundredths of any wait that sleeps.
const SPIN_ALONE: Duration = Duration::from_millis(8);
/// Ranks that sleep wake up together on whichever core is idle, and the scheduler takes several
/// ticks to spread them again. Yielding meanwhile takes little from the others.
const SPIN_SHARED: Duration = Duration::from_millis(25);
/// Where spinning takes time that a peer needs, and a yield would not hand it over.
const SPIN_BRIEFLY: Duration = Duration::from_micros(20);
/// A yield this long went to a thread that computes. The scheduler favours a sleeper over that
/// thread, and puts one that yields behind it.
const LONG_YIELD: Duration = Duration::from_micros(700);
/// Where ranks outnumber the cores, most waits are over once the others have had a few turns.
const QUICK_YIELDS: u32 = 16;
const YIELDS_PER_CHECK: u32 = 64;
/// A preemption this soon after a probe is taken for the probe's own.
const RECENT_PROBE: Duration = Duration::from_micros(500);

/// A host's own loops of test calls yield only when it knows of oversubscription. They do after
/// this many empty ones too, and then once in so many.
const TESTS_BEFORE_YIELDING: u32 = 8192;
const TESTS_PER_YIELD: u32 = 1024;
/// In place of both, once a yield has shown that the core is shared.
const TESTS_ON_A_SHARED_CORE: u32 = 8;

/// How a wait should behave for now.
pub struct Habit {
    /// How long it polls before it sleeps.
    pub spin: Duration,
    /// Whether it yields after each empty poll.
    pub yields: bool,
}

/// What is known of the host's cores when a rank starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cores {
    /// The ranks outnumber them.
    pub is_oversubscribed: bool,
    /// A container's quota allows less time than the ranks would spin away.
    pub is_throttled: bool,
}

/// What a rank has learnt of the competition for its core, over all its waits.
pub struct Crowding {
    may_spin: bool,
    quick_yields: u32,
    cores: Cores,
    setting: Wait,
    is_core_shared: bool,
    /// Yields since `preemptions` was read.
    yields: u32,
    preemptions: u64,
    /// Test calls that have found nothing since one last did.
    empty_tests: u32,
    /// When a probe began whose yield has not been noted.
    open_probe: Option<Instant>,
    shuns_yields_until: Option<Instant>,
}

impl Crowding {
    pub fn new(cores: Cores, settings: &Settings) -> Self {
        let setting = settings.wait;
        Self {
            may_spin: !cores.is_oversubscribed && setting != Wait::Sleep,
            quick_yields: match cores.is_oversubscribed
                && !cores.is_throttled
                && setting != Wait::Sleep
            {
                true => QUICK_YIELDS,
                false => 0,
            },
            cores,
            setting,
            is_core_shared: false,
            yields: 0,
            preemptions: 0,
            empty_tests: 0,
            open_probe: None,
            shuns_yields_until: None,
        }
    }

    /// Whether polling on keeps no other rank from running.
    #[inline(always)]
    pub fn may_spin(&self) -> bool {
        self.may_spin
    }

    /// How often a wait may yield and poll again before it follows the policy, which needs a clock.
    #[inline(always)]
    pub fn quick_yields(&self) -> u32 {
        self.quick_yields
    }

    /// Whether yields have found another thread on this core, where the launcher knew of none.
    #[inline(always)]
    pub fn is_core_shared(&self) -> bool {
        self.is_core_shared
    }

    /// Call after each test call. Returns whether to yield.
    #[inline(always)]
    pub fn count_test(&mut self, has_moved: bool) -> bool {
        self.empty_tests = if has_moved { 0 } else { self.empty_tests + 1 };
        let patience = match self.is_core_shared {
            true => TESTS_ON_A_SHARED_CORE,
            false => TESTS_BEFORE_YIELDING,
        };
        let is_due = self.empty_tests >= patience;
        if is_due {
            self.empty_tests = patience.saturating_sub(TESTS_PER_YIELD);
        }
        is_due
    }

    /// Whether the `wait` setting lets a blocking call sleep.
    pub fn may_sleep(&self) -> bool {
        self.setting != Wait::Spin
    }

    pub fn habit(&self, now: Instant, may_sleep: bool) -> Habit {
        let shuns_yields = may_sleep && self.shuns_yields_until.is_some_and(|end| now < end);
        let is_shared = self.cores.is_oversubscribed || self.is_core_shared;
        let spin = match (self.cores.is_throttled || shuns_yields, is_shared) {
            _ if self.setting == Wait::Sleep => Duration::ZERO,
            (true, _) => SPIN_BRIEFLY,
            (false, true) => SPIN_SHARED,
            (false, false) => SPIN_ALONE,
        };
        let yields = is_shared && !shuns_yields;
        Habit { spin, yields }
    }

    /// Call before a yield whose purpose is to find out whether another thread wants the core.
    pub fn begin_probe(&mut self, now: Instant, preemptions: impl FnOnce() -> u64) {
        if self.cores.is_oversubscribed {
            return;
        }
        let before = std::mem::replace(&mut self.preemptions, preemptions());
        // A yield that lets the peer answer ends its wait, which then never notes it.
        let was_preempted = self.preemptions != before;
        match self.open_probe.replace(now) {
            Some(at) if was_preempted && now - at < RECENT_PROBE => self.set_core_shared(true),
            _ => self.yields = YIELDS_PER_CHECK - 1,
        }
    }

    /// Call after any yield.
    pub fn end_yield(&mut self, took: Duration, now: Instant, preemptions: impl FnOnce() -> u64) {
        if self.cores.is_oversubscribed {
            return;
        }
        self.open_probe = None;
        // One may be any passing process. Only a second in a row changes how we wait.
        if took > LONG_YIELD && self.is_core_shared {
            self.shuns_yields_until = Some(now + 10 * took.min(Duration::from_millis(10)));
        }
        self.yields += 1;
        if self.yields >= YIELDS_PER_CHECK {
            let before = std::mem::replace(&mut self.preemptions, preemptions());
            let least = if self.is_core_shared { 4 } else { 1 };
            self.set_core_shared(self.preemptions.wrapping_sub(before) >= least);
        }
    }

    fn set_core_shared(&mut self, is_shared: bool) {
        self.is_core_shared = is_shared;
        self.may_spin = !is_shared && self.setting != Wait::Sleep;
        self.yields = 0;
    }
}
