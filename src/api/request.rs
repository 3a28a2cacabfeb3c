//! Operations under way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::inner::{Buffer, Handle};
use super::{Failure, Status};

/// Bounds a wait whose waker another wait for the same request has displaced.
const LONGEST_PARK: Duration = Duration::from_millis(100);

/// A request is an operation under way. It owns its buffer, of type `B`, until
/// [`wait`](Self::wait) or `.await` gives it back, so dropping or forgetting a request is safe.
///
/// Dropping a receive cancels it. If it has matched already, its message goes to the next receive
/// that fits, so a receive may lose a `select!` or a timeout. Any other operation goes on without
/// its request.
///
/// # As a future
/// It works under any executor. While one is pending, a thread of the domain's makes progress, runs
/// handlers, and sleeps when there is nothing to do.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let mut settings = tagmq::Settings::default();
/// # settings.set("transports", "shm")?;
/// # let endpoint = tagmq::Domain::open(&settings)?.endpoint()?;
/// # let peer = endpoint.connect(&endpoint.address())?;
/// endpoint.send(peer, 1, b"hello".to_vec()).await?;
/// let (_, message) = endpoint.receive_vec(None, 1, u64::MAX).await?;
/// assert_eq!(message, b"hello");
/// # Ok(())
/// # }
/// ```
pub struct Request<B = Vec<u8>> {
    ticket: Ticket,
    unpack: fn(Buffer) -> B,
}

/// The part of a request that does not depend on its buffer's type.
struct Ticket {
    shared: Handle,
    /// `None` once the result has been taken.
    id: Option<usize>,
}

impl<B> Request<B> {
    #[inline(always)]
    pub(super) fn new((shared, id): (Handle, usize), unpack: fn(Buffer) -> B) -> Self {
        let id = Some(id);
        let ticket = Ticket { shared, id };
        Self { ticket, unpack }
    }

    /// Makes progress once, and says whether the operation is over, well or badly.
    /// If so, [`wait`](Self::wait) returns at once.
    #[must_use]
    pub fn test(&self) -> bool {
        let shared = &self.ticket.shared;
        shared.poll();
        self.ticket.id.is_none_or(|id| shared.lock().report(id))
    }

    /// Makes progress for up to `timeout`, and says whether the operation is over.
    /// If not, it is still under way.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        wait_in_one_domain(&[&self.ticket], timeout).is_some()
    }

    /// Makes progress for up to `timeout`, until one of `requests` is over, and says which. Of
    /// several in one domain, it is the one that ended first. They may be of different domains.
    ///
    /// It returns `None` if the time runs out, or if there are no requests.
    ///
    /// ```
    /// # use {std::time::Duration, tagmq::Request};
    /// # let mut settings = tagmq::Settings::default();
    /// # settings.set("transports", "shm")?;
    /// # let endpoint = tagmq::Domain::open(&settings)?.endpoint()?;
    /// # let peer = endpoint.connect(&endpoint.address())?;
    /// let mut requests = Vec::from_iter((0..3).map(|tag| endpoint.receive_vec(None, tag, !0)));
    /// endpoint.send(peer, 2, b"two".to_vec()).wait()?;
    ///
    /// let index = Request::wait_any(&requests, Duration::MAX).ok_or("no requests")?;
    /// assert_eq!(requests.swap_remove(index).wait()?.1, b"two");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn wait_any<'a>(
        requests: impl IntoIterator<Item = &'a Self>,
        timeout: Duration,
    ) -> Option<usize>
    where
        B: 'a,
    {
        let tickets = Vec::from_iter(requests.into_iter().map(|request| &request.ticket));
        let first = &tickets.first()?.shared;
        match tickets.iter().all(|it| Arc::ptr_eq(&it.shared, first)) {
            true => wait_in_one_domain(&tickets, timeout),
            false => wait_in_several_domains(&tickets, timeout),
        }
    }

    /// Makes progress until the operation is over, and gives back its buffer.
    ///
    /// # Errors
    /// Whatever ended the operation, together with the buffer.
    ///
    /// # Panics
    /// If `.await` has given the result already.
    #[inline(always)]
    pub fn wait(self) -> Result<(Status, B), Failure<B>> {
        let Self { mut ticket, unpack } = self;
        ticket.take(unpack)
    }

    /// Asks for the operation to be withdrawn. It then ends either with
    /// [`Error::Cancelled`](super::Error::Cancelled) and no effect, or as it would have anyway.
    ///
    /// That succeeds for a deferred operation that has not started, a receive that has not
    /// matched, and a send that is still waiting to leave. A send may need its peer's answer.
    pub fn cancel(&self) {
        if let Some(id) = self.ticket.id {
            self.ticket.shared.act(|state| state.cancel(id));
        }
    }
}

impl<B> Future for Request<B> {
    type Output = Result<(Status, B), Failure<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let request = self.get_mut();
        match request.ticket.poll(context.waker()) {
            true => Poll::Ready(request.ticket.take(request.unpack)),
            false => Poll::Pending,
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}

impl Ticket {
    fn poll(&self, waker: &Waker) -> bool {
        self.id
            .is_none_or(|id| self.shared.poll_operation(id, waker))
    }

    #[inline(always)]
    fn take<B>(&mut self, unpack: fn(Buffer) -> B) -> Result<(Status, B), Failure<B>> {
        let id = self.id.expect("this request has given its result already");
        let (mut state, is_caught) = self.shared.wait(id);
        // Until now, a handler's panic had to leave us the operation to drop.
        self.id = None;
        if is_caught {
            let (status, bytes) = state.take_caught(id);
            state.release();
            return Ok((status, unpack(Buffer::Whole(bytes))));
        }
        let (result, buffer) = state.take(id);
        state.release();
        let buffer = unpack(buffer);
        match result {
            Ok(status) => Ok((status, buffer)),
            Err(error) => Err(Failure {
                error: *error,
                buffer,
            }),
        }
    }
}

impl Drop for Ticket {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.shared.detach(id);
        }
    }
}

fn wait_in_one_domain(tickets: &[&Ticket], timeout: Duration) -> Option<usize> {
    let mut seen = None;
    tickets.first()?.shared.wait_timeout(timeout, |state| {
        if seen.replace(state.ended) == Some(state.ended) && state.held.is_empty() {
            return None;
        }
        let mut end_of = |ticket: &Ticket| ticket.id.map_or(Some(0), |id| state.end_of(id));
        let ends = tickets.iter().enumerate();
        let (_, index) = (ends.filter_map(|(index, it)| Some((end_of(it)?, index)))).min()?;
        tickets[index].id.map(|id| state.report(id));
        Some(index)
    })
}

/// A thread cannot sleep on several domains at once, so their drivers wake it.
fn wait_in_several_domains(tickets: &[&Ticket], timeout: Duration) -> Option<usize> {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (start, waker) = (Instant::now(), Arc::new(Unpark(thread::current())).into());
    let found = loop {
        let found = tickets.iter().position(|ticket| ticket.poll(&waker));
        let time_left = timeout.saturating_sub(start.elapsed());
        if found.is_some() || time_left.is_zero() {
            break found;
        }
        thread::park_timeout(time_left.min(LONGEST_PARK));
    };
    for (index, ticket) in tickets.iter().enumerate() {
        if let Some(id) = ticket.id {
            let mut state = ticket.shared.lock();
            state.set_waker(id, None);
            _ = found == Some(index) && state.report(id);
        }
    }
    found
}
