//! What every fabric library's transport provides, and the parts that they share.

mod channel;
mod fabric;
mod frame;
mod host;
mod intake;
mod interface;
mod ofi;
mod psm;
mod system;
mod ucx;

pub use channel::Channel;
pub use fabric::{
    Abilities, Chunk, Events, Fabric, Injected, Packing, Refusal, Sent, Token, Wiring,
};
pub use frame::{FRAME_LEN, Frame};
pub use host::{Access, Answer, Host};
pub use intake::{Intake, SenderId};
pub use interface::{Contact, Deaf, Network, Priority, Wakeup};
pub use system::over;

use super::{Fault, Kind, Opening};

/// Opens the networks of one kind that this host has: at least one, or the reason for none.
pub fn open(kind: Kind, opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    match kind {
        Kind::Shm => Ok(Vec::new()),
        Kind::Psm2 => psm::open::<psm::Psm2>(opening),
        Kind::Psm => psm::open::<psm::Psm>(opening),
        Kind::Ofi => ofi::open(opening),
        Kind::Ucx => ucx::open(opening),
    }
}
