//! Fetches addresses on a thread of its own. The launcher may have to ask another host's daemon,
//! which must hold up no other traffic, however long it takes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Poll;
use std::time::Duration;

use super::abi::ProcessName;
use super::modex;
use crate::sys::{Stack, Thread};
use crate::worker::WorkerAddress;

/// Most fetches take less. Sleeping meanwhile lends the core to the threads that answer.
const PATIENCE: Duration = Duration::from_millis(2);

/// A roster has listed the process, so it has published an address.
const FAILURE: &str = "the launcher did not give its address; see the launcher's messages, \
                       and check that its daemons on both hosts are running";

type Fetched = Result<WorkerAddress, String>;

/// The thread, and its queue. Dropping the last handle waits for the fetches that have begun.
pub struct Fetcher {
    // First, so that the thread is told to end before it is joined.
    queue: Sender<(ProcessName, Sender<Fetched>)>,
    queued: Arc<AtomicUsize>,
    _thread: Thread,
}

impl Fetcher {
    pub fn start() -> io::Result<Arc<Self>> {
        let (queue, requests) = mpsc::channel::<(_, Sender<Fetched>)>();
        let queued = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&queued);
        let serve = move || {
            for (name, answer) in requests {
                let fetched = modex::fetch(name)
                    .map(|card| card.address)
                    .map_err(|_| FAILURE.into());
                count.fetch_sub(1, Ordering::Relaxed);
                // Whoever asked may have closed since.
                _ = answer.send(fetched);
            }
        };
        let _thread = Thread::start("tagmq-fetcher", Stack::Default, serve)?;
        Ok(Arc::new(Self {
            queue,
            queued,
            _thread,
        }))
    }

    /// The first call of the result begins the fetch.
    pub fn lookup(self: &Arc<Self>, name: ProcessName) -> impl FnMut() -> Poll<Fetched> + use<> {
        let (fetcher, mut answer) = (Arc::clone(self), None::<Receiver<Fetched>>);
        move || {
            let mut patience = Duration::ZERO;
            let answer = answer.get_or_insert_with(|| {
                let (sender, receiver) = mpsc::channel();
                if fetcher.queued.fetch_add(1, Ordering::Relaxed) == 0 {
                    patience = PATIENCE;
                }
                _ = fetcher.queue.send((name, sender));
                receiver
            });
            answer
                .recv_timeout(patience)
                .map_or(Poll::Pending, Poll::Ready)
        }
    }
}
