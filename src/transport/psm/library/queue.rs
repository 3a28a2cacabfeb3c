//! An endpoint's matched queue. It owns each buffer for as long as the library may touch it.

use std::time::Instant;
use std::{mem, ptr};

use slab::Slab;

use super::calls::{Calls, Handle, OK, Status};
use super::endpoint::{Closing, Endpoint, Remote};
use super::inbox::Inbox;
use super::process::Error;
use crate::sys::region::Region;
use crate::transport::Fault;

/// Set in the context of a receive of the inbox, above its buffer's number.
const OF_INBOX: usize = 1 << (usize::BITS - 1);

/// Each request carries a note of type `N`, which comes back when it finishes.
pub struct Queue<C: Calls, N> {
    endpoint: Endpoint<C>,
    handle: Handle,
    requests: Slab<Request<N>>,
    inbox: Inbox,
    /// The request last peeked. Freeing it can wait until its news has been passed on.
    peeked: Handle,
    /// The context and result of an [`Event::Other`].
    finished: Option<(usize, Option<usize>)>,
}

// SAFETY: the library ties no handle to a thread, and every call through one needs `&mut self`.
unsafe impl<C: Calls, N: Send> Send for Queue<C, N> {}

struct Request<N> {
    handle: Handle,
    /// Empty if the memory is a lent [`Region`].
    buffer: Vec<u8>,
    is_receive: bool,
    note: N,
}

pub enum Event<'a> {
    /// A message in the inbox, with its tag.
    Arrival(u64, &'a [u8]),
    /// A message that did not arrive whole, or any other request. [`Queue::take_finished`] has it.
    Other,
}

pub struct Finished<N> {
    pub note: N,
    pub buffer: Vec<u8>,
    /// The bytes that a receive stored. `None` if the request failed.
    pub len: Option<usize>,
}

impl<C: Calls, N> Queue<C, N> {
    pub fn open(endpoint: Endpoint<C>) -> Result<Self, Fault> {
        let calls = &endpoint.library.calls;
        // SAFETY: the endpoint is open, and has no queue yet.
        let handle = unsafe { calls.mq_init(endpoint.handle) }.map_err(|code| {
            let error = Error::new(calls, code);
            Fault::new(
                format!("the matched queue did not open ({error})"),
                "check the host's free memory and the library's own variables",
            )
        })?;
        Ok(Self {
            endpoint,
            handle,
            requests: Slab::new(),
            inbox: Inbox::default(),
            peeked: ptr::null_mut(),
            finished: None,
        })
    }

    pub fn endpoint(&mut self) -> &mut Endpoint<C> {
        &mut self.endpoint
    }

    /// Sends `buffer[..len]`, and returns whether that has finished already. If not, the buffer is
    /// taken until it has.
    #[inline]
    pub fn send(
        &mut self,
        to: Remote,
        tag: u64,
        buffer: &mut Vec<u8>,
        len: usize,
        note: N,
    ) -> Result<bool, Error> {
        let bytes = &buffer[..len];
        // SAFETY: the buffer is kept below, unless the request has finished.
        let handle = unsafe { self.start_send(to, tag, bytes.as_ptr(), bytes.len()) }?;
        // SAFETY: the request is live, and is not kept if this frees it.
        match unsafe { self.calls().test(handle) }.map(|status| status.code) {
            Some(OK) => Ok(true),
            Some(code) => Err(Error::new(self.calls(), code)),
            None => {
                self.keep(handle, mem::take(buffer), false, note);
                Ok(false)
            }
        }
    }

    /// Sends without a request, and so waits for as long as the library needs the bytes.
    #[inline]
    pub fn send_blocking(&mut self, to: Remote, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        let (to, memory) = (
            self.endpoint.remote(to),
            (bytes.as_ptr(), short(bytes.len())),
        );
        // SAFETY: the queue is open and the peer connected, and the call is done with the bytes.
        match unsafe { self.calls().send(self.handle, to, tag, memory) } {
            OK => Ok(()),
            code => Err(Error::new(self.calls(), code)),
        }
    }

    /// Sends a region of less than 4 GiB.
    pub fn send_region(
        &mut self,
        to: Remote,
        tag: u64,
        from: Region,
        note: N,
    ) -> Result<(), Error> {
        // SAFETY: a region is valid until its transfer is reported over.
        let handle = unsafe { self.start_send(to, tag, from.start(), from.size()) }?;
        self.keep(handle, Vec::new(), false, note);
        Ok(())
    }

    /// Makes `count` buffers for the messages whose tag equals `tag` in the bits of `mask`.
    pub fn with_inbox(mut self, tag: u64, mask: u64, count: usize, size: usize) -> Self {
        assert_eq!(self.inbox.posted(), 0, "the library holds the old buffers");
        self.inbox = Inbox::new(tag, mask, count, size);
        self
    }

    /// Posts the inbox's buffers, until the library has `count` of them or all.
    #[inline(always)]
    pub fn refill(&mut self, count: usize) -> Result<(), Error> {
        self.free_peeked();
        while self.inbox.posted() < count
            && let Some(index) = self.inbox.next_idle()
        {
            let (tag, mask) = (self.inbox.tag, self.inbox.mask);
            let (start, len) = self.inbox.memory(index);
            // SAFETY: the inbox leaves a lent buffer alone, and outlives the endpoint.
            let handle = unsafe { self.start_receive(tag, mask, (start, len), OF_INBOX | index) }?;
            self.inbox.lend(index, handle);
        }
        Ok(())
    }

    /// Receives the message with exactly this tag into a region of less than 4 GiB.
    pub fn receive_region(&mut self, tag: u64, into: Region, note: N) -> Result<(), Error> {
        let (memory, key) = ((into.start(), into.size()), self.requests.vacant_key());
        // SAFETY: a region is valid until its transfer is reported over.
        let handle = unsafe { self.start_receive(tag, u64::MAX, memory, key) }?;
        self.keep(handle, Vec::new(), true, note);
        Ok(())
    }

    /// Finds the oldest finished request. If there is none, the library makes progress first.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Event<'_>> {
        self.free_peeked();
        // SAFETY: the queue is open.
        let (handle, status) = unsafe { self.calls().ipeek(self.handle) }?;
        self.peeked = handle;
        Some(self.event(status))
    }

    /// The inbox's oldest receive, if that has finished. This is quicker than `peek`, and never
    /// lets the library make progress, so the inbox need not be refilled first.
    #[inline(always)]
    pub fn next_arrival(&mut self) -> Option<Event<'_>> {
        // SAFETY: it is posted, and `event` forgets it.
        let status = unsafe { self.calls().test(self.inbox.oldest()?) }?;
        Some(self.event(status))
    }

    #[inline(always)]
    fn event(&mut self, status: Status) -> Event<'_> {
        let is_whole = status.code == OK;
        if status.context & OF_INBOX == 0 {
            // Its handle is about to be freed, so it must not be cancelled.
            self.requests[status.context].is_receive = false;
            self.finished = Some((status.context, is_whole.then_some(status.len)));
            return Event::Other;
        }
        let (index, len) = (
            status.context & !OF_INBOX,
            usize::from(is_whole) * status.len,
        );
        // SAFETY: the library has just said so.
        let bytes = unsafe { self.inbox.take_back(index, len) };
        match is_whole {
            true => Event::Arrival(status.tag, bytes),
            false => Event::Other,
        }
    }

    pub fn take_finished(&mut self) -> Option<Finished<N>> {
        let (key, len) = self.finished.take()?;
        let Request { buffer, note, .. } = self.requests.remove(key);
        Some(Finished { note, buffer, len })
    }

    /// Makes progress, whether or not any request has finished.
    pub fn poll(&mut self) {
        // SAFETY: the endpoint is open.
        unsafe { self.calls().poll(self.endpoint.handle) };
    }

    /// Withdraws the chosen receives, except those already matched, and returns their notes.
    pub fn cancel(&mut self, is_chosen: impl Fn(&N) -> bool) -> Vec<N> {
        // SAFETY: the request is a live receive, and is removed below if this frees it.
        let withdraw = |request: &Request<N>| unsafe { self.withdraw(request.handle) };
        let requests = self.requests.iter();
        let withdrawn: Vec<_> = requests
            .filter(|(_, request)| request.is_receive && is_chosen(&request.note))
            .filter_map(|(key, request)| withdraw(request).then_some(key))
            .collect();
        let remove = |key| self.requests.remove(key).note;
        withdrawn.into_iter().map(remove).collect()
    }

    /// # Safety
    /// It must be a live receive, and not be used again if this returns true.
    unsafe fn withdraw(&self, request: Handle) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { self.calls().cancel(request) && self.calls().test(request).is_some() }
    }

    /// Closes the queue and its endpoint: gracefully until `deadline`, then by force.
    pub fn close(mut self, deadline: Instant) -> Closing {
        self.release(deadline)
    }

    fn release(&mut self, deadline: Instant) -> Closing {
        if !self.endpoint.is_free_by(deadline) {
            mem::forget((mem::take(&mut self.requests), mem::take(&mut self.inbox)));
            return self.endpoint.abandon();
        }
        self.free_peeked();
        self.cancel(|_| true);
        let inbox = mem::take(&mut self.inbox);
        for request in inbox.handles() {
            // SAFETY: it is posted, and the inbox is not used again.
            unsafe { self.withdraw(request) };
        }
        let requests = self.requests.drain();
        let buffers: Vec<_> = requests.map(|request| request.buffer).collect();
        if buffers.iter().any(Vec::is_empty) && C::GENERATION.longest_close.is_none() {
            // A close left running would go on using a region after its owner had it back.
            mem::forget((buffers, inbox));
            return self.endpoint.abandon();
        }
        if C::GENERATION.finalizes_queue {
            // SAFETY: the queue is open, and is not used again.
            unsafe { self.calls().mq_finalize(self.handle) };
        }
        self.endpoint.close(deadline, (buffers, inbox))
    }

    #[inline]
    fn calls(&self) -> &C {
        &self.endpoint.library.calls
    }

    /// # Safety
    /// The memory must stay valid until the request finishes. `keep` must come next.
    #[inline]
    unsafe fn start_send(
        &mut self,
        to: Remote,
        tag: u64,
        start: *const u8,
        len: usize,
    ) -> Result<Handle, Error> {
        let (to, key) = (self.endpoint.remote(to), self.requests.vacant_key());
        let (calls, memory) = (self.calls(), (start, short(len)));
        // SAFETY: the queue is open and the peer connected. The caller vouches for the memory.
        unsafe { calls.isend(self.handle, to, tag, memory, key) }
            .map_err(|code| Error::new(calls, code))
    }

    /// # Safety
    /// The memory must stay valid and writable until the request finishes.
    #[inline(always)]
    unsafe fn start_receive(
        &mut self,
        tag: u64,
        mask: u64,
        (start, len): (*mut u8, usize),
        context: usize,
    ) -> Result<Handle, Error> {
        let calls = self.calls();
        // SAFETY: the queue is open. The caller vouches for the memory.
        unsafe { calls.irecv(self.handle, tag, mask, (start, short(len)), context) }
            .map_err(|code| Error::new(calls, code))
    }

    #[inline(always)]
    fn keep(&mut self, handle: Handle, buffer: Vec<u8>, is_receive: bool, note: N) {
        self.requests.insert(Request {
            handle,
            buffer,
            is_receive,
            note,
        });
    }

    #[inline(always)]
    fn free_peeked(&mut self) {
        let peeked = mem::replace(&mut self.peeked, ptr::null_mut());
        if !peeked.is_null() {
            // SAFETY: the request has finished, and this was its last handle.
            unsafe { self.calls().test(peeked) };
        }
    }
}

impl<C: Calls, N> Drop for Queue<C, N> {
    fn drop(&mut self) {
        if !self.endpoint.handle.is_null() {
            self.release(Instant::now());
        }
    }
}

#[inline]
fn short(len: usize) -> u32 {
    u32::try_from(len).expect("the library's lengths have 32 bits")
}
