//! Asks a peer's kernel whether the peer is there.
//!
//! A reliable endpoint says "try again" alike for a peer that is dead, out of reach, or busy
//! computing. So each rank also keeps a TCP port open, its door. The kernel answers a knock on it
//! for as long as the process exists, even if it is stopped, and refuses from then on.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::sys;

pub struct Door(Socket);

pub struct Knock(Socket);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Present,
    Absent,
    /// The network or a firewall did not let the knock through.
    None,
}

impl Door {
    pub fn open(host: IpAddr) -> io::Result<Self> {
        let address = SocketAddr::new(host, 0);
        let socket = socket_for(address)?;
        // A connection that sends nothing then never joins the queue, so that no number of knocks
        // can fill it while this process is not looking.
        let seconds: libc::c_int = 3600;
        let (value, len) = ((&raw const seconds).cast(), size_of_val(&seconds) as _);
        // SAFETY: the option is an `int`, and this points to one.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_DEFER_ACCEPT,
                value,
                len,
            )
        };
        socket.bind(&address.into())?;
        socket.listen(libc::c_int::MAX)?;
        Ok(Self(socket))
    }

    pub fn port(&self) -> Option<u16> {
        Some(self.0.local_addr().ok()?.as_socket()?.port())
    }

    /// Turns away whatever did get in.
    pub fn sweep(&self) {
        for _ in 0..64 {
            if self.0.accept().is_err() {
                break;
            }
        }
    }
}

impl Knock {
    /// Fails with the answer, if there is one at once.
    pub fn start(door: SocketAddr) -> io::Result<Result<Self, Answer>> {
        let socket = socket_for(door)?;
        // Closing then resets the connection, which leaves nothing behind at either end.
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(match socket.connect(&door.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(answer(&error)),
            _ => Ok(Self(socket)),
        })
    }

    pub fn answer(&self) -> Option<Answer> {
        match self.0.take_error() {
            Ok(Some(error)) => Some(answer(&error)),
            _ => self.0.peer_addr().ok().map(|_| Answer::Present),
        }
    }
}

/// The IP address in an endpoint's name, if the provider has such names.
pub fn socket_address(format: u32, name: &[u8]) -> Option<SocketAddr> {
    use libc::{sockaddr_in, sockaddr_in6};
    use std::mem::offset_of;
    fn field<const N: usize>(name: &[u8], offset: usize) -> Option<[u8; N]> {
        name.get(offset..)?.first_chunk().copied()
    }
    if ![sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&format) {
        return None;
    }
    let family = u16::from_ne_bytes(field(name, offset_of!(sockaddr_in, sin_family))?);
    let port = u16::from_be_bytes(field(name, offset_of!(sockaddr_in, sin_port))?);
    let host: IpAddr = match family.into() {
        libc::AF_INET => field::<4>(name, offset_of!(sockaddr_in, sin_addr))?.into(),
        libc::AF_INET6 => field::<16>(name, offset_of!(sockaddr_in6, sin6_addr))?.into(),
        _ => return None,
    };
    Some(SocketAddr::new(host, port))
}

fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )
}

fn answer(error: &io::Error) -> Answer {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Answer::Absent,
        // It was let in first.
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Answer::Present,
        _ => Answer::None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn knock(door: SocketAddr) -> Answer {
        let wait = |knock: Knock| (0..1_000_000).find_map(|_| knock.answer()).unwrap();
        Knock::start(door)
            .unwrap()
            .map_or_else(|answer| answer, wait)
    }

    #[test]
    fn an_unattended_door_answers_more_knocks_than_a_queue_holds_until_it_closes() {
        let door = Door::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        door.0.listen(4).unwrap();
        let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), door.port().unwrap());
        for _ in 0..50 {
            assert_eq!(knock(address), Answer::Present);
        }
        drop(door);
        assert_eq!(knock(address), Answer::Absent);
    }
}
