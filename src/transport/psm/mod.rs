//! The fabrics `psm2` and `psm`: packets as eager messages into receives kept posted, and chunks
//! as messages with tags of their own.

mod address;
mod depth;
mod device;
mod envelope;
mod fabric;
mod library;
mod link;
mod staging;
#[cfg(test)]
mod tests;

use self::fabric::PsmFabric;
use self::library::{Library, Shared};
pub use self::library::{Psm, Psm2};
use super::network::Network;
use super::network::over;
use crate::transport::{Fault, Opening};

pub fn open<C: Shared>(opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    let fabric = PsmFabric::open(Library::<C>::shared()?, opening)?;
    Ok(vec![over(fabric, opening)])
}
