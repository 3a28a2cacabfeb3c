//! The one table of how long each kind of wait polls and sleeps.

use std::time::Duration;

/// Who waits, which picks a row of limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitKind {
    /// A blocking call of the program's.
    #[default]
    Blocking,
    /// A thread that waits on the program's behalf, and must leave it the core.
    Background,
    /// A close, which may last for hours.
    Closing,
    /// A call that must not block. The program may test rarely, so the call stays with a large
    /// transfer that is moving, rather than take one bufferful.
    Test,
    /// The helper, which takes its time from a program that computes.
    Helper,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct WaitLimits {
    /// The longest that it polls while nothing moves. A crowded core makes it less.
    pub spin: Duration,
    /// Bounds the cost of a missed ring, and the time to notice what nobody rings for.
    pub nap: Duration,
    /// It returns after this long, however much is still moving.
    pub call: Duration,
}

impl WaitKind {
    pub fn limits(self) -> WaitLimits {
        const NONE: Duration = Duration::MAX;
        let (micros, millis) = (Duration::from_micros, Duration::from_millis);
        let (spin, nap, call) = match self {
            Self::Blocking => (millis(25), millis(100), NONE),
            Self::Background => (micros(50), millis(100), NONE),
            Self::Closing => (millis(1), millis(5), NONE),
            Self::Test => (micros(100), Duration::ZERO, millis(20)),
            Self::Helper => (micros(20), millis(50), millis(20)),
        };
        WaitLimits { spin, nap, call }
    }
}

/// What a collective does before, and beside, the blocking wait that it ends in.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveLimits {
    /// It looks at a member's stamp this often, for about a microsecond, before it also polls.
    pub quick_looks: u32,
    /// How long a short call waits for room on its board.
    pub room: Duration,
    /// How long a member must be away before its helper is woken.
    pub absence: Duration,
}

impl CollectiveLimits {
    /// In place of `quick_looks` where ranks outnumber the cores, with a yield after each.
    pub const YIELDING_LOOKS: u32 = 4;

    /// Where a rank may not spin, a member that seems away may only be waiting for the core.
    #[inline(always)]
    pub fn new(may_spin: bool) -> Self {
        let (micros, millis) = (Duration::from_micros, Duration::from_millis);
        let (quick_looks, room, absence) = match may_spin {
            true => (48, micros(200), micros(15)),
            false => (0, millis(2), millis(1)),
        };
        Self {
            quick_looks,
            room,
            absence,
        }
    }
}
