//! An endpoint's matched queue. It owns each buffer for as long as the library may touch it.

use std::time::Instant;
use std::{mem, ptr};

use slab::Slab;

use super::calls::{Calls, Handle, OK, SENDSYNC, Status, Tag};
use super::endpoint::{Closing, Endpoint, Remote};
use super::inbox::Inbox;
use super::process::Error;
use crate::sys::region::Region;
use crate::transport::Fault;

/// Set in the context of a receive of the inbox, above its buffer's number.
const OF_INBOX: usize = 1 << 31;

/// The matched queue. Each request carries a note of type `N`, which comes back when it finishes.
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

/// What a poll of the queue has found.
pub enum Event<'a> {
    /// A message in the inbox, with its tag.
    Arrival(Tag, &'a [u8]),
    /// A message that did not arrive whole, or any other request. [`Queue::take_finished`] has it.
    Other,
}

/// A request that has ended, with the buffer that it had taken.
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
        tag: Tag,
        buffer: &mut Vec<u8>,
        len: usize,
        note: N,
    ) -> Result<bool, Error> {
        let bytes = &buffer[..len];
        // SAFETY: the buffer is kept below, unless the request has finished.
        let handle = unsafe { self.start_send(to, tag, (bytes.as_ptr(), bytes.len()), 0) }?;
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
    #[inline(always)]
    pub fn send_blocking(&mut self, to: Remote, tag: Tag, bytes: &[u8]) -> Result<(), Error> {
        let (to, memory) = (to.handle(), (bytes.as_ptr(), short(bytes.len())));
        // SAFETY: the queue is open and the peer connected, and the call is done with the bytes.
        match unsafe { self.calls().send(self.handle, to, &tag, memory) } {
            OK => Ok(()),
            code => Err(Error::new(self.calls(), code)),
        }
    }

    /// Sends a region of less than 4 GiB. One that `is_early` stays here until its receive is posted.
    pub fn send_region(
        &mut self,
        to: Remote,
        tag: Tag,
        from: Region,
        is_early: bool,
        note: N,
    ) -> Result<(), Error> {
        let flags = if is_early { SENDSYNC } else { 0 };
        // SAFETY: a region is valid until its transfer is reported over.
        let handle = unsafe { self.start_send(to, tag, (from.start(), from.size()), flags) }?;
        self.keep(handle, Vec::new(), false, note);
        Ok(())
    }

    /// Keeps receives for the messages whose tag equals `tag` in the bits of `mask`.
    pub fn with_inbox(mut self, tag: Tag, mask: Tag) -> Self {
        assert_eq!(self.inbox.posted(), 0, "the library holds the old buffers");
        self.inbox = Inbox::new(tag, mask);
        self
    }

    /// Posts the inbox's buffers, until the library has one of them and `spare` more.
    #[inline(always)]
    pub fn refill(&mut self, spare: u8) -> Result<(), Error> {
        self.free_peeked();
        while self.inbox.posted() <= spare.into() {
            let index = self.inbox.next_idle();
            let (memory, context) = (self.inbox.memory(index), OF_INBOX | usize::from(index));
            let (calls, tag, mask) = (self.calls(), &self.inbox.tag, &self.inbox.mask);
            // SAFETY: the queue is open. The inbox leaves a lent buffer alone, and outlives it.
            match unsafe { calls.irecv(self.handle, tag, mask, memory, context) } {
                Ok(request) => self.inbox.lend(index, request),
                Err(code) => return Err(Error::new(calls, code)),
            }
        }
        Ok(())
    }

    /// Receives the message with exactly this tag into a region of less than 4 GiB.
    pub fn receive_region(&mut self, tag: Tag, into: Region, note: N) -> Result<(), Error> {
        let (memory, key) = (
            (into.start(), short(into.size())),
            self.requests.vacant_key(),
        );
        let (calls, mask) = (self.calls(), Tag::new(u64::MAX, u32::MAX));
        // SAFETY: the queue is open, and a region is valid until its transfer is reported over.
        let handle = unsafe { calls.irecv(self.handle, &tag, &mask, memory, key) }
            .map_err(|code| Error::new(calls, code))?;
        self.keep(handle, Vec::new(), true, note);
        Ok(())
    }

    /// Matches the message with exactly this tag, and stores none of it.
    pub fn discard(&mut self, tag: Tag, note: N) -> Result<(), Error> {
        // SAFETY: an empty region needs no memory.
        let nowhere = unsafe { Region::new(ptr::dangling(), 0) };
        self.receive_region(tag, nowhere, note)
    }

    /// Finds the oldest finished request. If there is none, the library makes progress first.
    /// Call `refill` before each, which frees the last.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Event<'_>> {
        debug_assert!(self.peeked.is_null());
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
        if status.context & OF_INBOX == 0 || status.code != OK {
            self.note_other(status.context, (status.code == OK).then_some(status.len));
            return Event::Other;
        }
        // SAFETY: the library has just said so.
        let bytes = unsafe { self.inbox.take_back(status.context as u8, status.len) };
        Event::Arrival(status.tag, bytes)
    }

    #[inline(never)]
    fn note_other(&mut self, context: usize, len: Option<usize>) {
        if context & OF_INBOX != 0 {
            // SAFETY: its receive has failed, and no byte is shown.
            unsafe { self.inbox.take_back(context as u8, 0) };
            return;
        }
        // Its handle is about to be freed, so it must not be cancelled.
        self.requests[context].is_receive = false;
        self.finished = Some((context, len));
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

    #[inline(always)]
    fn calls(&self) -> &C {
        &self.endpoint.library.calls
    }

    /// # Safety
    /// The memory must stay valid until the request finishes. `keep` must come next.
    #[inline]
    unsafe fn start_send(
        &mut self,
        to: Remote,
        tag: Tag,
        (start, len): (*const u8, usize),
        flags: u32,
    ) -> Result<Handle, Error> {
        let (to, key) = (to.handle(), self.requests.vacant_key());
        let (calls, memory) = (self.calls(), (start, short(len)));
        // SAFETY: the queue is open and the peer connected. The caller vouches for the memory.
        unsafe { calls.isend(self.handle, to, &tag, memory, flags, key) }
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
        if !self.peeked.is_null() {
            let peeked = mem::replace(&mut self.peeked, ptr::null_mut());
            // SAFETY: the request has finished, and this was its last handle.
            unsafe { self.calls().free(self.handle, peeked) };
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

#[inline(always)]
fn short(len: usize) -> u32 {
    u32::try_from(len).expect("the library's lengths have 32 bits")
}
