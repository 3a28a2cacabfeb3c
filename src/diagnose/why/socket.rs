//! How `tagmq why` reaches a rank: an abstract Unix socket, which is no file and no network port.
//!
//! Connecting is the whole request, so a rank reads nothing that could be malformed. It sends a
//! greeting once its gather has begun, and then the survey. Each end checks the other's user.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, process};

use socket2::{Domain, SockAddr, Socket, Type};

use super::ranks::Rank;
use super::survey::Survey;
use crate::sys::{check_same_user, with_signals_blocked};

const PREFIX: &str = "tagmq-why";
/// The survey's encoding is private to one version.
const GREETING: &str = concat!("tagmq ", env!("CARGO_PKG_VERSION"), "\n");

/// How often a rank that has been asked is woken, so that its gather can time out.
const WAKE_INTERVAL: Duration = Duration::from_millis(10);
/// Longer than a gather takes.
const PATIENCE: Duration = Duration::from_secs(6);
const WRITE_PATIENCE: Duration = Duration::from_secs(1);

/// One rank's socket. Its name holds all of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// The same for all ranks of a job. Any user can read it, so it must not be the job's key.
    pub job: u32,
    pub rank: Rank,
    pub size: Rank,
    pub pid: u32,
    /// Random, so that nobody can take the name first.
    pub nonce: u32,
}

impl Address {
    /// This user's ranks in this network namespace, by job and rank.
    pub fn all() -> io::Result<Vec<Self>> {
        // Other programs' names need not be text.
        let table = fs::read("/proc/net/unix")?;
        let (table, prefix) = (String::from_utf8_lossy(&table), format!(" @{}", prefix()));
        let names = table.lines().filter_map(|line| line.split_once(&prefix));
        let mut all = Vec::from_iter(names.filter_map(|(_, name)| Self::parse(name)));
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    fn parse(name: &str) -> Option<Self> {
        let fields: Option<Vec<u32>> = name.split('-').map(|field| field.parse().ok()).collect();
        let [job, rank, size, pid, nonce] = fields?.try_into().ok()?;
        Some(Self {
            job,
            rank,
            size,
            pid,
            nonce,
        })
    }

    /// Without the leading zero byte.
    pub fn name(&self) -> String {
        let fields = [self.job, self.rank, self.size, self.pid, self.nonce];
        prefix() + &fields.map(|field| field.to_string()).join("-")
    }
}

fn prefix() -> String {
    format!("{PREFIX}-{}-", rustix::process::geteuid().as_raw())
}

/// A thread that sleeps until the user asks. Dropping it joins the thread.
pub struct Listener {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    pid: u32,
}

struct Shared {
    socket: UnixListener,
    request: Mutex<Request>,
    should_stop: AtomicBool,
}

#[derive(Default, PartialEq)]
enum Request {
    #[default]
    None,
    New,
    Taken,
    Answered(Survey),
}

impl Listener {
    /// `wake` must make the rank call `take_request` soon. It may not wait for the rank.
    pub fn start(address: Address, wake: impl Fn() + Send + 'static) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            socket: UnixListener::bind_addr(&SocketAddr::from_abstract_name(address.name())?)?,
            request: Mutex::default(),
            should_stop: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        // The program's thread-local storage comes out of this too.
        let builder = thread::Builder::new().stack_size(256 << 10);
        let builder = builder.name("tagmq-why".into());
        let thread = with_signals_blocked(|| builder.spawn(move || theirs.listen(wake)))?;
        Ok(Self {
            shared,
            thread: Some(thread),
            pid: process::id(),
        })
    }

    /// Whether the user has asked since the last call. `answer` must follow.
    pub fn take_request(&self) -> bool {
        let mut request = self.shared.request();
        let is_new = *request == Request::New;
        if is_new {
            *request = Request::Taken;
        }
        is_new
    }

    pub fn answer(&self, survey: Survey) {
        let mut request = self.shared.request();
        if *request == Request::Taken {
            *request = Request::Answered(survey);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child shares the socket, but has no thread.
        let thread = self.thread.take();
        if self.pid != process::id() {
            return std::mem::forget(thread);
        }
        self.shared.should_stop.store(true, Ordering::Relaxed);
        let _ = rustix::net::shutdown(&self.shared.socket, rustix::net::Shutdown::Both);
        let _ = thread.map(JoinHandle::join);
    }
}

impl Shared {
    fn request(&self) -> MutexGuard<'_, Request> {
        self.request.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listen(&self, wake: impl Fn()) {
        while !self.should_stop.load(Ordering::Relaxed) {
            match self.socket.accept() {
                Ok((stream, _)) => _ = self.serve(&stream, &wake),
                // Out of descriptors, perhaps, for now.
                Err(_) if !self.should_stop.load(Ordering::Relaxed) => {
                    thread::sleep(10 * WAKE_INTERVAL);
                }
                Err(_) => {}
            }
            *self.request() = Request::None;
        }
    }

    fn serve(&self, mut stream: &UnixStream, wake: &impl Fn()) -> io::Result<()> {
        check_same_user(stream)?;
        stream.set_write_timeout(Some(WRITE_PATIENCE))?;
        let (started, mut has_greeted) = (Instant::now(), false);
        // Writing nothing fails once the caller has left. This thread takes no SIGPIPE.
        let is_there = |stream| rustix::net::send(stream, &[], rustix::net::SendFlags::NOSIGNAL);
        is_there(stream)?;
        *self.request() = Request::New;
        while started.elapsed() < PATIENCE && !self.should_stop.load(Ordering::Relaxed) {
            wake();
            thread::sleep(WAKE_INTERVAL);
            is_there(stream)?;
            if !has_greeted && *self.request() != Request::New {
                stream.write_all(GREETING.as_bytes())?;
                has_greeted = true;
            }
            let bytes = match &*self.request() {
                Request::Answered(survey) if has_greeted => postcard::to_stdvec(survey),
                _ => continue,
            };
            return stream.write_all(&bytes.map_err(io::Error::other)?);
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("none of its ranks on this host answers")]
    Silent,
    #[error("it ended, or was stopped, while it was being asked")]
    Interrupted,
    #[error("it runs another version of tagmq")]
    OtherVersion,
}

/// Asks the first of one job's `ranks` that is able to gather.
pub fn ask(ranks: &[Address]) -> Result<Survey, AskError> {
    let mut stream = first_to_greet(ranks).ok_or(AskError::Silent)?;
    let mut bytes = Vec::new();
    let read = (stream.set_nonblocking(false))
        .and_then(|()| stream.set_read_timeout(Some(PATIENCE)))
        .and_then(|()| stream.read_to_end(&mut bytes));
    read.map_err(|_| AskError::Interrupted)?;
    let bytes = bytes.strip_prefix(GREETING.as_bytes());
    let survey = postcard::from_bytes::<Survey>(bytes.ok_or(AskError::OtherVersion)?);
    let survey = survey.ok().filter(Survey::is_sound);
    survey.ok_or(AskError::Interrupted)
}

/// A stopped rank's socket still takes connections, so ever more ranks are tried at once.
fn first_to_greet(ranks: &[Address]) -> Option<UnixStream> {
    let (mut untried, mut streams) = (ranks.iter().filter_map(|rank| connect(rank).ok()), vec![]);
    let has_greeted = |stream: &UnixStream| {
        let peeked = rustix::net::recv(stream, &mut [0], rustix::net::RecvFlags::PEEK);
        peeked.is_ok_and(|(len, _)| len > 0)
    };
    for turn in 0..300 {
        if turn % 30 == 0 {
            streams.extend(untried.by_ref().take(1 + 3 * streams.len()));
        }
        if let Some(at) = streams.iter().position(has_greeted) {
            return Some(streams.swap_remove(at));
        }
        streams.first()?;
        thread::sleep(WAKE_INTERVAL);
    }
    None
}

/// It does not block, even where a stopped rank's backlog is full.
fn connect(rank: &Address) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(format!("\0{}", rank.name()))?)?;
    let stream = UnixStream::from(socket);
    check_same_user(&stream)?;
    Ok(stream)
}
