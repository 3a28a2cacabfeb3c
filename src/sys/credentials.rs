//! Who is at the other end of a local socket.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// Not through rustix, which cannot hold the process id, 0, of a peer in another PID namespace.
pub fn check_same_user(stream: &UnixStream) -> io::Result<()> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let (socket, mut len) = (stream.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let into = (&raw mut peer).cast();
    // SAFETY: `into` has the room that `len` states.
    if unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } < 0
    {
        return Err(io::Error::last_os_error());
    }
    match peer.uid == rustix::process::geteuid().as_raw() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}
