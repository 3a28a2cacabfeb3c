//! When a rank polls, yields or sleeps, and the thread that stands in for it.
//!
//! Only `waiter` and `helper` read a clock or block. The other files decide, from the time and what
//! they are shown, so `tests/waiting.rs` runs them in virtual time.

mod closing;
mod crowding;
mod helper;
mod host;
mod limits;
mod pace;
mod policy;
mod schedule;
mod waiter;

pub use closing::{CloseStep, CloseWait, Outstanding, PATIENCE, Prospect};
pub use crowding::{Cores, Crowding};
pub use helper::Helper;
pub use host::{HostInterval, HostRounds, HostWork, WaitSource};
pub use limits::{CollectiveLimits, WaitKind, WaitLimits};
pub(super) use pace::{Due, Pace};
pub use policy::{Observation, PollBudget, Step, Unannounced, WaitPolicy};
pub use schedule::{Awakening, HelperSchedule, Turn};
pub use waiter::{Pause, PollLoop, Waiter};
