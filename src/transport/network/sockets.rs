//! What the kernel knows of the TCP sockets that fabric libraries hold in this process.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use socket2::SockRef;

/// Places in `struct tcp_info`, in words: the milliseconds since data, and since an
/// acknowledgement, last came.
const LAST_DATA: usize = 13;
const LAST_ACK: usize = 14;
const ESTABLISHED: u8 = 1;

/// For each host that this process has a connection to, how long ago anything last came from it.
pub fn silences() -> HashMap<IpAddr, Duration> {
    let mut silences = HashMap::new();
    for_each_descriptor(|socket| {
        let peer = socket.peer_addr().ok().and_then(|it| it.as_socket());
        if let Some((peer, silence)) = peer.zip(silence(socket)) {
            let least = silences.entry(peer.ip().to_canonical()).or_insert(silence);
            *least = silence.min(*least);
        }
    });
    silences
}

/// Has a listener leave out of its queue any connection that sends nothing, so that no number of
/// probes can fill it while this process is not looking.
pub fn ignore_probes(listener: &impl AsRawFd) {
    let seconds: libc::c_int = 3600;
    let (value, len) = ((&raw const seconds).cast(), size_of_val(&seconds) as _);
    let (level, option) = (libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT);
    // SAFETY: the option is an `int`, and `value` points to one.
    unsafe { libc::setsockopt(listener.as_raw_fd(), level, option, value, len) };
}

/// The same for a library's listener, whose own peers speak first.
pub fn ignore_probes_at(port: SocketAddr) {
    for_each_descriptor(|socket| {
        let own = socket.local_addr().ok().and_then(|it| it.as_socket());
        if own == Some(port) && socket.peer_addr().is_err() {
            ignore_probes(&**socket);
        }
    });
}

fn for_each_descriptor(mut look: impl FnMut(&SockRef<'_>)) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    for entry in entries.flatten() {
        if let Ok(number) = entry.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: it is never closed, read or written through this. If its owner has just
            // closed it, the questions asked of it fail, or are answered for another file.
            look(&SockRef::from(&unsafe { BorrowedFd::borrow_raw(number) }));
        }
    }
}

fn silence(socket: &SockRef<'_>) -> Option<Duration> {
    let mut info = [0_u32; LAST_ACK + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (level, option, into) = (libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes.
    let status = unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, into, &mut len) };
    (status == 0 && info[0].to_ne_bytes()[0] == ESTABLISHED)
        .then(|| Duration::from_millis(info[LAST_DATA].min(info[LAST_ACK]).into()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_hosts_silence_lasts_until_any_connection_brings_something() {
        let listener = TcpListener::bind("127.0.0.77:0").unwrap();
        let port = listener.local_addr().unwrap();
        let ours = TcpStream::connect(port).unwrap();
        let (mut theirs, _) = listener.accept().unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert!(silences()[&port.ip()] >= Duration::from_millis(80));
        let start = std::time::Instant::now();
        theirs.write_all(b"x").unwrap();
        ours.peek(&mut [0]).unwrap();
        assert!(silences()[&port.ip()] <= start.elapsed() + Duration::from_millis(20));
    }
}
