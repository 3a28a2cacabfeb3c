//! How a peer gets our segment's file: through `/proc`, or else over a socket.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};

use super::segment::{self, SegmentFile};
use crate::sys::{EventThread, Task, Wake, check_same_user};
use crate::transport::WorkerId;

struct FileServer {
    file: Arc<SegmentFile>,
    listener: UnixListener,
}

/// Hands the file to those that ask. It fails where sockets are forbidden.
pub fn serve(worker: WorkerId, file: Arc<SegmentFile>, events: &EventThread) -> io::Result<Task> {
    let listener = UnixListener::bind_addr(&socket_address(worker)?)?;
    listener.set_nonblocking(true)?;
    let readable = Wake::Readable(listener.as_raw_fd());
    let server = FileServer { file, listener };
    Ok(events.add(readable, move || match server.accept() {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
            // Out of descriptors, perhaps, for now.
            Wake::After(Duration::from_millis(50))
        }
        _ => readable,
    }))
}

impl Drop for FileServer {
    fn drop(&mut self) {
        // Unlike closing, this also reaches the copy that a forked child holds.
        let _ = rustix::net::shutdown(&self.listener, Shutdown::Both);
    }
}

impl FileServer {
    fn accept(&self) -> io::Result<()> {
        let _ = self.hand_over(&self.listener.accept()?.0);
        Ok(())
    }

    fn hand_over(&self, stream: &UnixStream) -> io::Result<()> {
        check_same_user(stream)?;
        let files = [self.file.file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(
            stream,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }
}

/// Opens a peer's segment, given its own view of its process id and descriptor.
pub fn fetch(
    worker: WorkerId,
    process: u32,
    descriptor: u32,
    patience: Duration,
) -> io::Result<OwnedFd> {
    open_through_proc(worker, process, descriptor).or_else(|_| ask_owner(worker, patience))
}

fn open_through_proc(worker: WorkerId, process: u32, descriptor: u32) -> io::Result<OwnedFd> {
    let path = format!("/proc/{process}/fd/{descriptor}");
    // In another PID namespace the number is someone else's, whose files we must not open.
    if !fs::read_link(&path)?
        .to_string_lossy()
        .contains(&segment::name(worker))
    {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(fs::File::options()
        .read(true)
        .write(true)
        .open(path)?
        .into())
}

fn ask_owner(worker: WorkerId, patience: Duration) -> io::Result<OwnedFd> {
    let stream = UnixStream::connect_addr(&socket_address(worker)?)?;
    check_same_user(&stream)?;
    stream.set_read_timeout(Some(patience))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            &stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The kernel drops a descriptor that we have no room for, and delivers the byte.
    let error = if received.bytes > 0 {
        libc::EMFILE
    } else {
        libc::EACCES
    };
    file.ok_or_else(|| io::Error::from_raw_os_error(error))
}

fn socket_address(worker: WorkerId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(segment::name(worker))
}
