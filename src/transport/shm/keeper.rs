//! A sleeping thread with two duties. Its death tells peers that this process has died, and it
//! hands the segment to those that cannot open it through `/proc`.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, ptr};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};

use super::segment::{self, Segment};
use crate::os::with_signals_blocked;
use crate::transport::WorkerId;

/// Whether a segment's owner lives. Reading it takes no system call and no process id.
#[repr(C)]
pub struct Liveness {
    /// A robust futex that the keeper holds: the kernel marks it when the keeper dies.
    word: AtomicU32,
    has_closed: AtomicU32,
}

impl Liveness {
    #[inline(always)]
    pub fn has_stopped(&self) -> bool {
        self.word.load(Ordering::Acquire) & libc::FUTEX_OWNER_DIED != 0
    }

    /// Whether it stopped on purpose.
    pub fn has_closed(&self) -> bool {
        self.has_closed.load(Ordering::Relaxed) != 0
    }
}

pub struct Keeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Shared {
    segment: Arc<Segment>,
    file: OwnedFd,
    /// `None` where sockets are forbidden.
    listener: Option<UnixListener>,
}

impl Keeper {
    pub fn start(worker: WorkerId, segment: Arc<Segment>, file: OwnedFd) -> io::Result<Self> {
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

    pub fn descriptor(&self) -> u32 {
        self.shared.file.as_raw_fd() as u32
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
        let liveness = &self.shared.segment.layout().liveness;
        liveness.has_closed.store(1, Ordering::Relaxed);
        liveness
            .word
            .store(libc::FUTEX_OWNER_DIED, Ordering::Release);
        if let Some(listener) = &self.shared.listener {
            let _ = rustix::net::shutdown(listener, Shutdown::Both);
        }
        thread.thread().unpark();
        let _ = thread.join();
    }
}

/// The kernel's `robust_list_head`, followed by its one entry.
#[repr(C)]
struct RobustList {
    first: *const u8,
    futex_offset: isize,
    pending: *const u8,
    entry: *const u8,
}

impl Shared {
    fn keep(&self, has_started: mpsc::Sender<()>) {
        let liveness = &self.segment.layout().liveness;
        let mut list = RobustList {
            first: ptr::null(),
            futex_offset: 0,
            pending: ptr::null(),
            entry: ptr::null(),
        };
        list.first = (&raw const list.entry).cast();
        list.entry = (&raw const list).cast();
        list.futex_offset = (liveness.word.as_ptr() as isize).wrapping_sub(list.first as isize);
        let head_len = std::mem::offset_of!(RobustList, entry);
        liveness.word.store(
            rustix::thread::gettid().as_raw_nonzero().get() as u32,
            Ordering::Relaxed,
        );
        // SAFETY: the list stays in place until it is withdrawn below. It displaces the C
        // library's, which is empty, as this thread takes no robust mutex.
        unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const list, head_len) };
        drop(has_started);
        while !liveness.has_stopped() {
            match self.listener.as_ref().map(UnixListener::accept) {
                Some(Ok((stream, _))) => _ = self.hand_over(&stream),
                // Out of descriptors, perhaps, for now.
                Some(Err(_)) => thread::park_timeout(Duration::from_millis(50)),
                None => thread::park(),
            }
        }
        // SAFETY: a null head means no list.
        unsafe {
            libc::syscall(
                libc::SYS_set_robust_list,
                ptr::null::<RobustList>(),
                head_len,
            )
        };
    }

    fn hand_over(&self, stream: &UnixStream) -> io::Result<()> {
        check_same_user(stream)?;
        let files = [self.file.as_fd()];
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

/// Maps a peer's segment, given its own view of its process id and descriptor.
pub fn fetch(
    worker: WorkerId,
    process: u32,
    descriptor: u32,
    patience: Duration,
) -> io::Result<Segment> {
    let file =
        open_through_proc(worker, process, descriptor).or_else(|_| ask_keeper(worker, patience))?;
    Segment::attach(file, worker)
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

/// Not through rustix, which cannot hold the process id, 0, of a peer in another PID namespace.
fn check_same_user(stream: &UnixStream) -> io::Result<()> {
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
