//! What a [`Channel`](crate::transport::channel::Channel) asks of the operating system, so that it can be simulated.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::engine::PeerId;
use crate::sys::region::Region;

/// What a peer's kernel said to a TCP connection to its probe port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Accepted,
    Refused,
    /// The network or a firewall let nothing through.
    Silence,
    /// This process has no spare descriptor to ask with.
    NoDescriptor,
}

/// What a transfer does to its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The clocks, sockets and limits of the process that a channel runs in.
pub trait Host: Send + 'static {
    /// The time, to a microsecond or better.
    fn now(&self) -> Duration;
    /// The time on a clock that is cheap to read, and may be some milliseconds behind.
    fn coarse_now(&self) -> Duration;
    /// Lets others run, in a loop that waits.
    fn relax(&mut self);

    /// Where peers may probe this process.
    fn probe_port(&self) -> Option<SocketAddr>;
    /// Equal in two processes if an IP address means the same host to both.
    fn network_namespace(&self) -> u64;
    /// Starts a probe, which `answers` reports on once.
    fn probe(&mut self, peer: PeerId, port: SocketAddr, patience: Duration);
    /// The probes that have ended. Call it several times a second.
    fn answers(&mut self) -> Vec<(PeerId, Answer)>;

    /// How long ago any TCP connection of this process last brought something from that host.
    fn silence_of(&mut self, host: IpAddr) -> Option<Duration>;
    /// Has probes of this process refused from now on.
    fn close_probe_port(&mut self);

    fn has_spare_descriptor(&self) -> bool;
    /// False only if part of `region` is known not to allow `access`.
    fn is_accessible(&self, region: Region, access: Access) -> bool;

    /// Tells the user of something that fails no request.
    fn warn(&mut self, text: &str);
    /// Says why, and ends the process.
    fn abort(&mut self, text: &str) -> !;
}
