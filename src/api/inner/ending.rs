//! The ends of endpoints and domains, which first serve the requests that have reached them.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::lock::ThreadKey;
use super::progress::Effort;
use super::say::say;
use super::service::Keeper;
use super::shared::Shared;
use super::waiting::Caller;
use crate::api::values::Closing;

/// Serving is given up when nothing has moved for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// The `close_timeout` of a thread that is panicking.
const TIME_TO_UNWIND: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(100);

/// The first panic of a handler.
type Panic = Option<Box<dyn Any + Send>>;

impl Shared {
    /// A handler's panic is raised again once the domain has closed.
    pub fn close(&self) -> Closing {
        let (closing, panic) = self.close_after_serving(false);
        panic.map_or(closing, |payload| panic::resume_unwind(payload))
    }

    /// The same for a drop, which has nobody to give an answer or a panic to.
    pub fn close_at_drop(&self) {
        if self.closing.get().is_some() {
            return;
        }
        let (closing, _) = self.close_after_serving(true);
        let (discarded, refused) = (self.discarded(), self.lock().losses.refused);
        if closing == Closing::Forced && discarded == 0 {
            say(
                "a domain was dropped while a peer did not answer, so its last messages may be \
                 lost; check that the peer is running, or call Domain::close to handle this",
            );
        } else if closing == Closing::Forced {
            say(&format!(
                "a domain was dropped and its close was forced, which gave up {discarded} of its \
                 messages, puts and gets; wait for its requests first, or call Domain::close to \
                 handle this",
            ));
        } else if refused > 0 {
            say(&format!(
                "a domain was dropped, and withdrew {refused} of its sends that no receive had \
                 matched; post their receives sooner, or call Domain::close, which goes on waiting",
            ));
        }
    }

    pub fn discarded(&self) -> usize {
        self.closing
            .get()
            .map_or(0, |_| self.lock().losses.discarded)
    }

    fn close_after_serving(&self, is_dropped: bool) -> (Closing, Panic) {
        let start = Instant::now();
        let mut panic = self.serve_arrived(None, start);
        let mut state = self.lock();
        let limit = state.worker.settings().close_timeout;
        if !state.is_closed {
            let unwinding = thread::panicking().then_some(TIME_TO_UNWIND);
            let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
            if let Some(left) = left.into_iter().chain(unwinding).min() {
                state.worker.limit_close(left);
            }
            state.close_worker(is_dropped);
            limit.inspect(|&limit| state.worker.limit_close(limit));
        }
        state.drop_spares();
        state.worker.wake_waiters();
        state.parked_driver.take().inspect(|it| it.unpark());
        let threads = (state.helper.take(), state.driver.take());
        // They need the lock to finish their turns.
        drop(state);
        drop(threads);
        // Messages went on arriving until our peers had heard.
        panic = panic.or(self.serve_arrived(None, start));
        let closing = *self.closing.get_or_init(|| self.lock().finish_close());
        // A handler may own anything.
        let handlers = mem::take(&mut self.lock().service.handlers);
        drop(handlers);
        (closing, panic)
    }

    /// Whether active messages have reached an endpoint that is being dropped. If not, it goes.
    pub fn remove_unless_wanted(&self, endpoint: u32, may_serve: bool) -> bool {
        let mut state = self.lock();
        if may_serve && !thread::panicking() && state.service.handlers.contains_key(&endpoint) {
            state.take_arrivals();
            if state.has_requests(Some(endpoint)) {
                return true;
            }
        }
        let handlers = state.remove_endpoint(endpoint);
        state.settle();
        state.worker.wake_waiters();
        // They may own anything.
        drop(state);
        drop(handlers);
        false
    }

    /// Runs the handlers of a dropped endpoint, which `keeper` holds open meanwhile. Returns false
    /// if that must wait for the end of the handler that is calling.
    pub fn serve_before_drop(&self, endpoint: u32, keeper: &Keeper) -> bool {
        let mut state = self.lock();
        if let Some(handlers) = state.service.handlers.get_mut(&endpoint) {
            handlers.keeper = Arc::downgrade(keeper);
        }
        if state.service.is_in_handler() {
            state.service.retiring.push(Arc::clone(keeper));
            return false;
        }
        drop(state);
        self.serve_arrived(Some(endpoint), Instant::now());
        // The caller has two references.
        self.await_borrower(|| Arc::strong_count(keeper) > 2);
        true
    }

    /// Waits while a thread of ours may be what `is_shared` sees holding an endpoint open. Left with
    /// the last reference, that thread would close the domain while the program exits.
    pub fn await_borrower(&self, is_shared: impl Fn() -> bool) {
        let is_borrowed =
            || (self.lock().service.borrower).is_some_and(|it| it != ThreadKey::current());
        let start = Instant::now();
        while is_shared() && is_borrowed() && start.elapsed() < PATIENCE && !thread::panicking() {
            thread::sleep(NAP);
        }
    }

    /// Serves the requests that are here, for one endpoint or for all. No flood can prolong it.
    fn serve_arrived(&self, endpoint: Option<u32>, start: Instant) -> Panic {
        let mut state = self.lock();
        if thread::panicking() || state.service.is_in_handler() || self.closing.get().is_some() {
            return None;
        }
        state.take_arrivals();
        let limit = state.worker.settings().close_timeout;
        let requests =
            state.count_requests(|_| true) + usize::from(state.service.dispatched.is_some());
        let (mut served, mut panic) = (state.service.served, None);
        let (goal, mut moved_at) = (served + requests as u64, Instant::now());
        while served < goal
            && state.has_requests(endpoint)
            && moved_at.elapsed() < PATIENCE
            && limit.is_none_or(|limit| start.elapsed() < limit)
            && self.closing.get().is_none()
        {
            let has_moved = match state.is_closed {
                true => state.serve(),
                false => state.turn(Effort::Full),
            };
            let run = AssertUnwindSafe(|| self.run_handlers(state, Caller::Program));
            match panic::catch_unwind(run) {
                Ok(false) if !has_moved => thread::sleep(NAP),
                Ok(_) => {}
                Err(payload) => panic = panic.or(Some(payload)),
            }
            state = self.lock();
            if mem::replace(&mut served, state.service.served) != served {
                moved_at = Instant::now();
            }
        }
        panic
    }
}
