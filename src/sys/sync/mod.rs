//! How threads and processes exclude and wake each other, at no cost to the fast path.

mod bias;
mod doorbell;
mod lock;
mod presence;
pub mod primitives;

pub use doorbell::{Doorbell, Ticket};
pub use lock::{BiasedLock, Guard};
pub use presence::{PeerActivity, Presence, PresenceHandle};
