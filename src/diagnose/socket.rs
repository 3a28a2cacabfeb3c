//! How the `tagmq` program reaches a rank: an abstract Unix socket, which is no file and no port.
//!
//! The program sends one short request. The rank sends a greeting once it has begun to gather, and
//! then the answer. Each end checks the other's user.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::net::{RecvFlags, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::report::{Lease, Snapshot};
use super::why::{Rank, Survey};
use crate::sys::{EventThread, Task, Wake, check_same_user};

const PREFIX: &str = "tagmq-why";
/// The encoding is private to one version.
const GREETING: &str = concat!("tagmq ", env!("CARGO_PKG_VERSION"), "\n");

/// How often a rank that has been asked is woken, so that its gather can time out.
const WAKE_INTERVAL: Duration = Duration::from_millis(10);
/// Longer than a gather takes.
const PATIENCE: Duration = Duration::from_secs(8);
/// For a request, which follows the connection at once.
const READ_PATIENCE: Duration = Duration::from_secs(1);

/// A `Request` is what the program wants of a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Survey,
    Snapshot(Lease),
}

/// An `Address` is one rank's socket, whose name holds all of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub user: u32,
    /// The same for all ranks of a job. Any user can read it, so it must not be the job's key.
    pub job: u32,
    pub rank: Rank,
    pub size: Rank,
    pub pid: u32,
    /// Random, so that nobody can take the name first.
    pub nonce: u32,
}

impl Address {
    /// Every socket in this network namespace that is named like a rank's, by user, job and rank.
    /// Anyone can make such a name, so see [`Address::is_ours`].
    pub fn all() -> io::Result<Vec<Self>> {
        // Other programs' names need not be text.
        let table = fs::read("/proc/net/unix")?;
        let (table, prefix) = (String::from_utf8_lossy(&table), format!(" @{PREFIX}-"));
        let names = table.lines().filter_map(|line| line.split_once(&prefix));
        let mut all = Vec::from_iter(names.filter_map(|(_, name)| Self::parse(name)));
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    fn parse(name: &str) -> Option<Self> {
        let fields: Option<Vec<u32>> = name.split('-').map(|field| field.parse().ok()).collect();
        let [user, job, rank, size, pid, nonce] = fields?.try_into().ok()?;
        Some(Self {
            user,
            job,
            rank,
            size,
            pid,
            nonce,
        })
    }

    /// Without the leading zero byte.
    pub fn name(&self) -> String {
        let fields = [
            self.user, self.job, self.rank, self.size, self.pid, self.nonce,
        ];
        format!(
            "{PREFIX}-{}",
            fields.map(|field| field.to_string()).join("-")
        )
    }

    /// Whether a process of this user's listens there.
    pub fn is_ours(&self) -> bool {
        self.user == rustix::process::geteuid().as_raw() && connect(self).is_ok()
    }
}

/// A `Listener` keeps a rank's socket on the event thread, which serves one caller at a time.
pub struct Listener {
    stage: Arc<Mutex<Stage>>,
    _task: Task,
}

/// A `Stage` says how far the rank has come with a request.
#[derive(Default)]
enum Stage {
    #[default]
    None,
    New(Request),
    Taken(Request),
    Answered(Vec<u8>),
}

/// A `Caller` is a connection from the `tagmq` program.
struct Caller {
    stream: UnixStream,
    deadline: Instant,
    has_asked: bool,
    /// What has been said to it so far, and how much of that has left.
    output: Vec<u8>,
    sent: usize,
    is_answered: bool,
}

impl Listener {
    /// `wake` must make the rank call `take_request` soon. It may not wait for the rank.
    pub fn start(
        events: &EventThread,
        address: Address,
        wake: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(address.name())?)?;
        socket.set_nonblocking(true)?;
        let stage = Arc::new(Mutex::default());
        let (theirs, mut caller) = (Arc::clone(&stage), None::<Caller>);
        let idle = Wake::Readable(socket.as_raw_fd());
        let serve = move || {
            if caller.is_none() {
                match socket.accept() {
                    Ok((stream, _)) => caller = Caller::new(stream).ok(),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // Out of descriptors, perhaps, for now.
                    Err(_) => return Wake::After(10 * WAKE_INTERVAL),
                }
            }
            if caller
                .as_mut()
                .is_some_and(|it| it.goes_on(&theirs, &wake).unwrap_or(false))
            {
                return Wake::After(WAKE_INTERVAL);
            }
            (caller, *lock(&theirs)) = (None, Stage::None);
            idle
        };
        let _task = events.add(idle, serve);
        Ok(Self { stage, _task })
    }

    /// What the user has asked since the last call. The answer must follow.
    pub fn take_request(&self) -> Option<Request> {
        let mut stage = lock(&self.stage);
        let Stage::New(request) = *stage else {
            return None;
        };
        *stage = Stage::Taken(request);
        Some(request)
    }

    pub fn give_survey(&self, survey: &Survey) {
        self.answer(survey, |request| request == Request::Survey);
    }

    pub fn give_snapshot(&self, snapshot: &Snapshot) {
        self.answer(snapshot, |request| request != Request::Survey);
    }

    /// The caller that asked for it may have left, and another have come.
    fn answer(&self, answer: &impl Serialize, is_meant: fn(Request) -> bool) {
        let bytes = postcard::to_stdvec(answer).unwrap_or_default();
        let mut stage = lock(&self.stage);
        if matches!(*stage, Stage::Taken(request) if is_meant(request)) {
            *stage = Stage::Answered(bytes);
        }
    }
}

fn lock(stage: &Mutex<Stage>) -> MutexGuard<'_, Stage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Caller {
    fn new(stream: UnixStream) -> io::Result<Self> {
        check_same_user(&stream)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            deadline: Instant::now() + READ_PATIENCE,
            has_asked: false,
            output: Vec::new(),
            sent: 0,
            is_answered: false,
        })
    }

    /// Does what it can without waiting, and returns whether more is to come.
    fn goes_on(&mut self, stage: &Mutex<Stage>, wake: &impl Fn()) -> io::Result<bool> {
        let is_in_time = Instant::now() < self.deadline;
        let mut input = [0; 32];
        match self.stream.read(&mut input) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(len @ 1..) if !self.has_asked => {
                let request = postcard::from_bytes(&input[..len]).map_err(io::Error::other)?;
                (*lock(stage), self.has_asked) = (Stage::New(request), true);
                self.deadline = Instant::now() + PATIENCE;
            }
            _ => return Ok(false),
        }
        let mut stage = lock(stage);
        if matches!(*stage, Stage::Taken(_) | Stage::Answered(_)) && self.output.is_empty() {
            self.output = GREETING.into();
        }
        if let Stage::Answered(answer) = &mut *stage {
            self.output.append(answer);
            self.is_answered = true;
        }
        drop(stage);
        if self.has_asked && !self.is_answered {
            wake();
        }
        while self.sent < self.output.len() {
            match rustix::net::send(&self.stream, &self.output[self.sent..], SendFlags::NOSIGNAL) {
                Ok(len) => {
                    (self.sent, self.deadline) = (self.sent + len, Instant::now() + PATIENCE)
                }
                Err(rustix::io::Errno::AGAIN) => return Ok(is_in_time),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(is_in_time && !self.is_answered)
    }
}

/// An `AskError` says why a job gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("none of its ranks on this host answers")]
    Silent,
    #[error("it ended, or was stopped, while it was being asked")]
    Interrupted,
    #[error("it runs another version of tagmq")]
    OtherVersion,
}

/// What one job waits for. `ranks` are its ranks on this host.
pub fn ask_survey(ranks: &[Address]) -> Result<Survey, AskError> {
    let survey = Some(ask(ranks, Request::Survey)?).filter(Survey::is_sound);
    survey.ok_or(AskError::Interrupted)
}

/// What one job has recorded so far. It goes on recording for as long as the lease says.
pub fn ask_snapshot(ranks: &[Address], lease: Lease) -> Result<Snapshot, AskError> {
    ask(ranks, Request::Snapshot(lease))
}

/// Asks the first of the ranks that is able to gather.
fn ask<T: DeserializeOwned>(ranks: &[Address], request: Request) -> Result<T, AskError> {
    let mut stream = first_to_greet(ranks, request).ok_or(AskError::Silent)?;
    let mut bytes = Vec::new();
    let read = (stream.set_nonblocking(false))
        .and_then(|()| stream.set_read_timeout(Some(PATIENCE)))
        .and_then(|()| stream.read_to_end(&mut bytes));
    read.map_err(|_| AskError::Interrupted)?;
    let bytes = bytes.strip_prefix(GREETING.as_bytes());
    postcard::from_bytes(bytes.ok_or(AskError::OtherVersion)?).map_err(|_| AskError::Interrupted)
}

/// A stopped rank's socket still takes connections, so ever more ranks are tried at once.
fn first_to_greet(ranks: &[Address], request: Request) -> Option<UnixStream> {
    let request = postcard::to_stdvec(&request).ok()?;
    let mut untried = ranks.iter().filter_map(|rank| {
        let stream = connect(rank).ok()?;
        rustix::net::send(&stream, &request, SendFlags::NOSIGNAL).ok()?;
        Some(stream)
    });
    let mut streams = Vec::new();
    let has_greeted = |stream: &UnixStream| {
        let peeked = rustix::net::recv(stream, &mut [0], RecvFlags::PEEK);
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
