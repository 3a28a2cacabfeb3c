//! Starts and joins the threads that tagmq adds to a program.

use std::io;
use std::thread::{self, JoinHandle};

use super::signals::with_signals_blocked;

/// How much stack a thread gets. The program's thread-local storage comes out of it too.
#[derive(Clone, Copy)]
pub enum Stack {
    /// For a thread that runs only our own code.
    Small,
    /// For one that calls a library or the program.
    Default,
}

/// A thread of ours, which takes none of the program's signals. Dropping it joins the thread, so
/// its owner must first have told it to stop.
pub struct Thread<T = ()> {
    handle: Option<JoinHandle<T>>,
    process: u32,
}

impl<T: Send + 'static> Thread<T> {
    pub fn start(
        name: &str,
        stack: Stack,
        run: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<Self> {
        let builder = thread::Builder::new().name(name.into());
        let builder = match stack {
            Stack::Small => builder.stack_size(256 << 10),
            Stack::Default => builder,
        };
        Ok(Self {
            handle: Some(with_signals_blocked(|| builder.spawn(run))?),
            process: std::process::id(),
        })
    }

    /// Waits for its result. There is none if it panicked.
    pub fn join(mut self) -> Option<T> {
        self.take_joinable()?.join().ok()
    }

    /// Lets it run on, for a thread that may be stuck in a library.
    pub fn detach(mut self) {
        drop(self.take_joinable());
    }
}

impl<T> Thread<T> {
    /// False in a forked child, which has the handle but not the thread, and must not speak for
    /// its parent.
    pub fn is_in_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    fn take_joinable(&mut self) -> Option<JoinHandle<T>> {
        let handle = self.handle.take()?;
        if !self.is_in_this_process() {
            std::mem::forget(handle);
            return None;
        }
        // A thread may drop its own handle, and cannot join itself.
        (handle.thread().id() != thread::current().id()).then_some(handle)
    }
}

impl<T> Drop for Thread<T> {
    fn drop(&mut self) {
        let _ = self.take_joinable().map(JoinHandle::join);
    }
}
