//! The real [`Host`]: clocks, the liveness probe's sockets, and this process's limits.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, Socket, Type};

use super::fabric::{Fabric, Wiring};
use super::host::{Access, Answer, Host};
use super::interface::Network;
use super::sockets;
use crate::engine::PeerId;
use crate::sys::proc::{self, MemoryMapping};
use crate::sys::region::Region;
use crate::transport::Opening;
use crate::transport::channel::Channel;

/// The listener is emptied once in this many calls of `answers`.
const SWEEP_PERIOD: u32 = 100;

static END_JOB: OnceLock<fn() -> !> = OnceLock::new();

/// Says how to end the whole job when a network cannot go on. Otherwise only this process exits.
/// It may be called on the helper's thread, and with the worker borrowed.
pub fn end_job_with(end_job: fn() -> !) {
    // A later start has the same to say.
    let _ = END_JOB.set(end_job);
}

/// The network that runs over `fabric` in this process.
pub fn over<F: Fabric>(fabric: F, opening: &Opening<'_>) -> Box<dyn Network> {
    let system = System::new(fabric.abilities().wiring);
    Box::new(Channel::new(fabric, system, opening))
}

struct System {
    calls: u32,
    listener: Option<Socket>,
    port: Option<SocketAddr>,
    namespace: u64,
    /// Each with when it is given up.
    probes: Vec<(PeerId, Result<Socket, Answer>, Instant)>,
    /// What the connections say of each host. It is read at most once for each batch of answers.
    silences: Option<HashMap<IpAddr, Duration>>,
}

impl System {
    fn new(wiring: Wiring) -> Self {
        let (listener, port) = match wiring {
            Wiring::Port(port) => {
                sockets::ignore_probes_at(port);
                (None, Some(port))
            }
            Wiring::Ip(ip) | Wiring::Apart(Some(ip)) => (listen(ip).ok(), None),
            Wiring::Apart(None) => (listen(outer_address()).ok(), None),
        };
        let port = port.or_else(|| listener.as_ref()?.local_addr().ok()?.as_socket());
        tracing::debug!(?port, "peers probe this process here");
        let (boot, namespace) = (proc::boot_id(), proc::namespace("net"));
        Self {
            calls: 0,
            listener,
            port,
            namespace: BuildHasherDefault::<DefaultHasher>::new().hash_one((boot, namespace)),
            probes: Vec::new(),
            silences: None,
        }
    }
}

impl Host for System {
    #[inline]
    fn now(&self) -> Duration {
        read_clock(ClockId::Monotonic)
    }

    #[inline]
    fn coarse_now(&self) -> Duration {
        read_clock(ClockId::MonotonicCoarse)
    }

    fn relax(&mut self) {
        thread::yield_now();
    }

    fn probe_port(&self) -> Option<SocketAddr> {
        self.port
    }

    fn network_namespace(&self) -> u64 {
        self.namespace
    }

    fn probe(&mut self, peer: PeerId, port: SocketAddr, patience: Duration) {
        let deadline = Instant::now() + patience;
        self.probes.push((peer, start_probe(port), deadline));
    }

    fn answers(&mut self) -> Vec<(PeerId, Answer)> {
        // Only a connection that sends something, such as a port scanner's, is ever queued.
        self.calls = (self.calls + 1) % SWEEP_PERIOD;
        if let Some(listener) = self.listener.as_ref().filter(|_| self.calls == 0) {
            (0..64).map_while(|_| listener.accept().ok()).for_each(drop);
        }
        self.silences = None;
        let mut answers = Vec::new();
        self.probes.retain(|(peer, probe, deadline)| {
            let answer = probe.as_ref().map_or_else(|&it| Some(it), answer_so_far);
            let answer = answer.or((Instant::now() >= *deadline).then_some(Answer::Silence));
            answers.extend(answer.map(|answer| (*peer, answer)));
            answer.is_none()
        });
        answers
    }

    fn silence_of(&mut self, host: IpAddr) -> Option<Duration> {
        let silences = self.silences.get_or_insert_with(sockets::silences);
        silences.get(&host).copied()
    }

    fn close_probe_port(&mut self) {
        self.listener = None;
    }

    fn has_spare_descriptor(&self) -> bool {
        !matches!(
            eventfd(0, EventfdFlags::CLOEXEC),
            Err(Errno::MFILE | Errno::NFILE)
        )
    }

    fn is_accessible(&self, region: Region, access: Access) -> bool {
        MemoryMapping::all().is_none_or(|maps| covers(&maps, region, access))
    }

    fn warn(&mut self, text: &str) {
        let _ = io::stderr().write_all(format!("tagmq: {text}\n").as_bytes());
    }

    fn abort(&mut self, text: &str) -> ! {
        self.warn(text);
        if let Some(end_job) = END_JOB.get() {
            end_job();
        }
        // SAFETY: leaving has no conditions. Exit handlers would call the library that is stuck.
        unsafe { libc::_exit(1) }
    }
}

/// False of a bridge for containers, which often has the same address on every host.
pub fn leads_outside(interface: &str) -> bool {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let is_default = |route: &str| route.split_whitespace().take(2).eq([interface, "00000000"]);
    let hardware = Path::new("/sys/class/net").join(interface).join("device");
    hardware.exists() || routes.lines().any(is_default)
}

/// The address at which other hosts are likeliest to reach this one.
fn outer_address() -> IpAddr {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|it| !it.is_link_local() && it.oper_status != if_addrs::IfOperStatus::Down);
    let drawbacks = |it: &&if_addrs::Interface| {
        (
            it.is_loopback(),
            !leads_outside(&it.name),
            it.ip().is_ipv6(),
        )
    };
    let best = interfaces.iter().min_by_key(drawbacks);
    best.map_or(Ipv4Addr::LOCALHOST.into(), if_addrs::Interface::ip)
}

#[inline]
fn read_clock(clock: ClockId) -> Duration {
    let now = clock_gettime(clock);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

fn listen(ip: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, 0);
    let socket = socket_for(address)?;
    sockets::ignore_probes(&socket);
    socket.bind(&address.into())?;
    socket.listen(libc::c_int::MAX)?;
    Ok(socket)
}

/// Fails with the answer, if there is one at once.
fn start_probe(port: SocketAddr) -> Result<Socket, Answer> {
    let socket = socket_for(port).map_err(|error| answer(&error))?;
    // Closing then resets the connection, which leaves nothing behind at either end.
    let _ = socket.set_linger(Some(Duration::ZERO));
    match socket.connect(&port.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(answer(&error)),
        _ => Ok(socket),
    }
}

fn answer_so_far(probe: &Socket) -> Option<Answer> {
    match probe.take_error() {
        Ok(Some(error)) => Some(answer(&error)),
        _ => probe.peer_addr().ok().map(|_| Answer::Accepted),
    }
}

fn answer(error: &io::Error) -> Answer {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => Answer::Refused,
        // It was let in first.
        Some(libc::ECONNRESET | libc::EPIPE) => Answer::Accepted,
        // A shortage here says nothing about the peer.
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EADDRNOTAVAIL) => {
            Answer::NoDescriptor
        }
        _ => Answer::Silence,
    }
}

fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let domain = Domain::for_address(address);
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// Whether the mappings in `maps`, which come in order, allow `access` to all of `region`.
fn covers(maps: &[MemoryMapping], region: Region, access: Access) -> bool {
    let allowed = maps.iter().filter(|mapping| match access {
        Access::Read => mapping.is_readable,
        Access::Write => mapping.is_writable,
    });
    let extend = |reached, mapping: &MemoryMapping| match mapping.addresses.contains(&reached) {
        true => mapping.addresses.end,
        false => reached,
    };
    let reached = allowed.fold(region.address(), extend);
    reached >= region.address() + region.size() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(system: &mut System, port: SocketAddr) -> Answer {
        system.probe(PeerId(1), port, Duration::from_secs(30));
        loop {
            if let Some((_, answer)) = system.answers().pop() {
                return answer;
            }
        }
    }

    #[test]
    fn an_unattended_port_accepts_more_probes_than_a_queue_holds_until_it_closes() {
        let open = || System::new(Wiring::Ip(Ipv4Addr::LOCALHOST.into()));
        let (mut asker, peer) = (open(), open());
        peer.listener.as_ref().unwrap().listen(4).unwrap();
        let port = peer.probe_port().unwrap();
        for _ in 0..50 {
            assert_eq!(ask(&mut asker, port), Answer::Accepted);
        }
        // Unlike closing, this also reaches a copy that another test's child has yet to close.
        let listener = peer.listener.as_ref().unwrap();
        listener.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(ask(&mut asker, port), Answer::Refused);
    }

    #[test]
    fn so_does_a_librarys_own_port() {
        let port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let library = socket_for(port).unwrap();
        library.bind(&port.into()).unwrap();
        library.listen(4).unwrap();
        let port = library.local_addr().unwrap().as_socket().unwrap();
        let mut system = System::new(Wiring::Port(port));
        for _ in 0..50 {
            assert_eq!(ask(&mut system, port), Answer::Accepted);
        }
    }

    #[test]
    fn a_buffer_is_accessible_only_if_every_page_is() {
        let maps = "1000-2000 rw-p 0\n2000-3000 r--p 0\n3000-4000 ---p 0\n5000-6000 rw-p 0\n";
        let maps = Vec::from_iter(maps.lines().filter_map(MemoryMapping::parse));
        for (start, len, access, expected) in [
            (0x1800, 0x1800, Access::Read, true),
            (0x1800, 0x1801, Access::Read, false),
            (0x1000, 0x1000, Access::Write, true),
            (0x1000, 0x1001, Access::Write, false),
            (0x4fff, 2, Access::Read, false),
        ] {
            // SAFETY: the region is only measured.
            let region = unsafe { Region::new(std::ptr::without_provenance(start), len) };
            assert_eq!(
                covers(&maps, region, access),
                expected,
                "{start:#x} {len:#x}"
            );
        }
    }
}
