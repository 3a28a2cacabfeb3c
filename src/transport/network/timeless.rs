//! A host for tests of a channel whose timers play no part.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::host::{Access, Answer, Host};
use crate::engine::PeerId;
use crate::sys::region::Region;

/// It has no probe port, and its time stands still.
pub struct Timeless;

impl Host for Timeless {
    fn now(&self) -> Duration {
        Duration::ZERO
    }
    fn coarse_now(&self) -> Duration {
        Duration::ZERO
    }
    fn relax(&mut self) {}
    fn probe_port(&self) -> Option<SocketAddr> {
        None
    }
    fn network_namespace(&self) -> u64 {
        0
    }
    fn probe(&mut self, _: PeerId, _: SocketAddr, _: Duration) {}
    fn answers(&mut self) -> Vec<(PeerId, Answer)> {
        Vec::new()
    }
    fn silence_of(&mut self, _: IpAddr) -> Option<Duration> {
        None
    }
    fn close_probe_port(&mut self) {}
    fn has_spare_descriptor(&self) -> bool {
        true
    }
    fn is_accessible(&self, _: Region, _: Access) -> bool {
        true
    }
    fn warn(&mut self, text: &str) {
        panic!("{text}");
    }
    fn abort(&mut self, text: &str) -> ! {
        panic!("{text}");
    }
}
