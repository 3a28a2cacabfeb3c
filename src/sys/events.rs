//! The one thread that waits on descriptors for a worker. It never takes the worker's lock, so it
//! answers even while the program holds that.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use super::scheduling::ask_for_short_slices;
use super::thread::{Stack, Thread};

/// Stands for the descriptor that interrupts the thread. Tasks are numbered from 1.
const INTERRUPT: u64 = 0;
/// A task whose descriptor cannot be watched runs again after this long.
const RETRY: Duration = Duration::from_millis(50);

/// A thread that sleeps in `epoll` and runs short tasks. Dropping it joins the thread.
pub struct EventThread {
    queue: Arc<EventQueue>,
    thread: Thread,
}

/// When a task runs next.
#[derive(Clone, Copy, Debug)]
pub enum Wake {
    /// When this descriptor, which the task keeps open, is readable.
    Readable(RawFd),
    After(Duration),
    /// Only when [`Task::wake_when_readable`] says so.
    OnRequest,
}

/// A handle that keeps a task on its thread. Once it is dropped the task is not running, and has
/// been dropped too.
pub struct Task {
    queue: Arc<EventQueue>,
    id: u64,
}

struct EventQueue {
    epoll: OwnedFd,
    interrupt: OwnedFd,
    agenda: Mutex<Agenda>,
    process: u32,
}

#[derive(Default)]
struct Agenda {
    tasks: HashMap<u64, Scheduled>,
    /// Numbers are never used again, so an event for a dropped task finds nothing.
    last_id: u64,
    /// What `keep` has asked for.
    to_keep: Vec<Box<dyn FnOnce() -> Box<dyn Any> + Send>>,
    should_stop: bool,
}

struct Scheduled {
    run: Box<dyn FnMut() -> Wake + Send>,
    due: Option<Instant>,
}

impl EventThread {
    pub fn start() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let interrupt = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let data = EventData::new_u64(INTERRUPT);
        epoll::add(&epoll, &interrupt, data, EventFlags::IN)?;
        let queue = Arc::new(EventQueue {
            epoll,
            interrupt,
            agenda: Mutex::default(),
            process: std::process::id(),
        });
        let theirs = Arc::clone(&queue);
        let thread = Thread::start("tagmq-events", Stack::Small, move || theirs.run())?;
        Ok(Self { queue, thread })
    }

    /// `run` must not block, nor drop a `Task`. It may be called when nothing is ready.
    pub fn add(&self, first: Wake, run: impl FnMut() -> Wake + Send + 'static) -> Task {
        let mut agenda = self.queue.agenda();
        agenda.last_id += 1;
        let (id, run) = (agenda.last_id, Box::new(run));
        let due = self.queue.schedule(id, first);
        agenda.tasks.insert(id, Scheduled { run, due });
        if due.is_some() {
            self.queue.interrupt();
        }
        let queue = Arc::clone(&self.queue);
        Task { queue, id }
    }

    /// Waits for the thread to call `make`, whose result it then keeps until it ends.
    pub fn keep<T: 'static>(&self, make: impl FnOnce() -> T + Send + 'static) {
        let (is_made, made) = mpsc::channel::<()>();
        self.queue.agenda().to_keep.push(Box::new(move || {
            let _is_made = is_made;
            Box::new(make())
        }));
        self.queue.interrupt();
        let _ = made.recv();
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        if self.thread.is_in_this_process() {
            self.queue.agenda().should_stop = true;
            self.queue.interrupt();
        }
    }
}

impl Task {
    /// Runs the task once, when the descriptor is next readable.
    pub fn wake_when_readable(&self, descriptor: RawFd) -> io::Result<()> {
        self.queue.watch(self.id, descriptor)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // A forked child may have inherited the lock in the hands of a thread that it lacks.
        if self.queue.process == std::process::id() {
            self.queue.agenda().tasks.remove(&self.id);
        }
    }
}

impl EventQueue {
    fn agenda(&self) -> MutexGuard<'_, Agenda> {
        self.agenda.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn interrupt(&self) {
        let _ = rustix::io::write(&self.interrupt, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        ask_for_short_slices();
        let (mut kept, mut ready) = (Vec::new(), None);
        loop {
            let mut agenda = self.agenda();
            if agenda.should_stop {
                return;
            }
            kept.extend(agenda.to_keep.drain(..).map(|make| make()));
            let now = Instant::now();
            for (&id, task) in &mut agenda.tasks {
                if ready == Some(id) || task.due.is_some_and(|due| due <= now) {
                    task.due = self.schedule(id, (task.run)());
                }
            }
            let due = agenda.tasks.values().filter_map(|task| task.due).min();
            drop(agenda);
            ready = self.wait(due);
        }
    }

    /// Returns the task whose descriptor is readable, if that is what ended the wait.
    fn wait(&self, until: Option<Instant>) -> Option<u64> {
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        let millis = left.map(|left| left.as_nanos().div_ceil(1_000_000));
        let timeout = millis.map_or(-1, |millis| millis.try_into().unwrap_or(i32::MAX));
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // rustix leaves an unused argument of this call unset, which valgrind reports to the user.
        // SAFETY: the descriptor is ours, and there is room for the one event.
        let id = match unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), &mut event, 1, timeout) } {
            1 => event.u64,
            0 => return None,
            _ if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {
                return None;
            }
            // The program has closed our descriptor. Ending the thread would look like its death.
            _ => {
                std::thread::sleep(RETRY);
                return None;
            }
        };
        if id == INTERRUPT {
            let _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
        }
        Some(id)
    }

    /// Returns the time at which the task is due, if it waits for one.
    fn schedule(&self, id: u64, wake: Wake) -> Option<Instant> {
        let delay = match wake {
            Wake::Readable(descriptor) => self.watch(id, descriptor).err().map(|_| RETRY),
            Wake::After(delay) => Some(delay),
            Wake::OnRequest => None,
        };
        Instant::now().checked_add(delay?)
    }

    fn watch(&self, id: u64, descriptor: RawFd) -> io::Result<()> {
        if descriptor < 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: it is not -1, and only `epoll_ctl` sees it, which checks that it is open and
        // neither reads nor closes it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let (data, flags) = (EventData::new_u64(id), EventFlags::IN | EventFlags::ONESHOT);
        match epoll::modify(&self.epoll, descriptor, data, flags) {
            Err(rustix::io::Errno::NOENT) => Ok(epoll::add(&self.epoll, descriptor, data, flags)?),
            result => Ok(result?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_task_runs_for_its_descriptor_and_its_timer_until_it_is_dropped() {
        let (events, (ran, runs)) = (EventThread::start().unwrap(), mpsc::channel());
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let readable = Wake::Readable(theirs.as_raw_fd());
        let task = events.add(readable, move || {
            let has_read = theirs.read(&mut [0]).is_ok();
            ran.send(has_read).unwrap();
            match has_read {
                true => Wake::After(Duration::from_millis(1)),
                false => readable,
            }
        });
        for _ in 0..2 {
            ours.write_all(&[0]).unwrap();
            assert_eq!([runs.recv(), runs.recv()], [Ok(true), Ok(false)]);
        }
        drop(task);
        assert!(runs.recv().is_err());
    }

    #[test]
    fn what_the_thread_keeps_is_made_at_once_and_dropped_as_it_ends() {
        let (events, (made, makes)) = (EventThread::start().unwrap(), mpsc::channel());
        events.keep(move || {
            made.send(std::thread::current().id()).unwrap();
            made
        });
        assert_ne!(makes.try_recv().unwrap(), std::thread::current().id());
        assert_eq!(makes.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(events);
        assert_eq!(makes.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
