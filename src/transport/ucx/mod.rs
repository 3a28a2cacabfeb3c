//! The fabric over UCX. A packet is an eager active message, and a chunk is a rendezvous one whose
//! header is its tag.

mod bell;
mod context;
mod fabric;
mod library;
mod link;
mod log;
mod offers;
mod request;
mod shortage;
mod tuning;
mod worker;

use self::context::Context;
use self::fabric::UcxFabric;
use self::library::Ucx;
use self::worker::Worker;
use super::network::Network;
use super::network::over;
use crate::sys::start_library;
use crate::transport::{Fault, Opening};

pub fn open(opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    let ucx = Ucx::load()?;
    let context = Context::open(ucx, opening)?;
    let (devices, timeout) = (context.devices, opening.settings.connect_timeout);
    let rdma = devices.rdma_interfaces;
    let variables = tuning::for_worker(devices.has_tcp, rdma, context.locked_memory, timeout)?;
    let open = || ucx.with_cache(context.hooks, || Worker::open(context));
    let fabric = UcxFabric::new(start_library(variables, open)?, devices, opening.worker)?;
    Ok(vec![over(fabric, opening)])
}
