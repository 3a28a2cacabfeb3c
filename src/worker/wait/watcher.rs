//! Rings the doorbell when a network's descriptor becomes readable, as a thread cannot sleep on a
//! futex and on descriptors at once.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::sys;
use crate::sys::sync::PresenceHandle;

const STOP: u64 = 0;
const NETWORK: u64 = 1;

pub struct Watcher {
    epoll: Arc<OwnedFd>,
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Watcher {
    pub fn start(presence: PresenceHandle) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP), EventFlags::IN)?;
        let theirs = Arc::clone(&epoll);
        let watch = move || {
            sys::ask_for_short_slices();
            loop {
                match epoll::wait(&theirs, &mut [MaybeUninit::uninit(); 1], None) {
                    Ok((&mut [event], _)) if event.data.u64() == NETWORK => presence.waiters.ring(),
                    Err(Errno::INTR) => {}
                    _ => return,
                }
            }
        };
        let builder = thread::Builder::new().name("tagmq-watcher".into());
        let thread = sys::with_signals_blocked(|| builder.stack_size(128 << 10).spawn(watch))?;
        Ok(Self {
            epoll,
            stop,
            thread: Some(thread),
            process: std::process::id(),
        })
    }

    /// Rings once, when an open network's descriptor is next readable.
    pub fn watch_once(&self, descriptor: RawFd) -> io::Result<()> {
        // SAFETY: its network has just given it out, and stays open for this call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let (data, flags) = (
            EventData::new_u64(NETWORK),
            EventFlags::IN | EventFlags::ONESHOT,
        );
        match epoll::modify(&self.epoll, descriptor, data, flags) {
            Err(Errno::NOENT) => Ok(epoll::add(&self.epoll, descriptor, data, flags)?),
            result => Ok(result?),
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process != std::process::id() {
            // A forked child has the handle but not the thread.
            return std::mem::forget(thread);
        }
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            thread.map(JoinHandle::join);
        }
    }
}
