//! A sleeping thread with two duties. Its death tells peers that this process has died, and it
//! hands the segment to those that cannot open it through `/proc`.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};

use super::segment::{self, Segment, SegmentFile};
use crate::sys::{check_same_user, with_signals_blocked};
use crate::transport::WorkerId;

pub struct Keeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Shared {
    segment: Arc<Segment>,
    file: SegmentFile,
    /// `None` where sockets are forbidden.
    listener: Option<UnixListener>,
}

impl Keeper {
    pub fn start(worker: WorkerId, segment: Arc<Segment>, file: SegmentFile) -> io::Result<Self> {
        let listener = socket_address(worker)
            .and_then(|at| UnixListener::bind_addr(&at))
            .ok();
        let shared = Arc::new(Shared {
            segment,
            file,
            listener,
        });
        let (theirs, (has_started, started)) = (Arc::clone(&shared), mpsc::channel());
        let builder = thread::Builder::new()
            .name("tagmq-keeper".into())
            .stack_size(128 << 10);
        let thread = with_signals_blocked(|| builder.spawn(move || theirs.keep(has_started)))?;
        let _ = started.recv();
        Ok(Self {
            shared,
            thread: Some(thread),
            process: std::process::id(),
        })
    }

    pub fn file(&self) -> &SegmentFile {
        &self.shared.file
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // A forked child has the memory but not the thread, and must not speak for its parent.
        let Some(thread) = self
            .thread
            .take()
            .filter(|_| self.process == std::process::id())
        else {
            return;
        };
        self.shared.segment.head().liveness.close();
        if let Some(listener) = &self.shared.listener {
            let _ = rustix::net::shutdown(listener, Shutdown::Both);
        }
        thread.thread().unpark();
        let _ = thread.join();
    }
}

impl Shared {
    fn keep(&self, has_started: mpsc::Sender<()>) {
        let liveness = &self.segment.head().liveness;
        liveness.hold_during(|| {
            drop(has_started);
            while !liveness.has_ended() {
                match self.listener.as_ref().map(UnixListener::accept) {
                    Some(Ok((stream, _))) => _ = self.hand_over(&stream),
                    // Out of descriptors, perhaps, for now.
                    Some(Err(_)) => thread::park_timeout(Duration::from_millis(50)),
                    None => thread::park(),
                }
            }
        });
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
    open_through_proc(worker, process, descriptor).or_else(|_| ask_keeper(worker, patience))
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

fn ask_keeper(worker: WorkerId, patience: Duration) -> io::Result<OwnedFd> {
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
