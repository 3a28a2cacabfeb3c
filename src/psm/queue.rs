//! An endpoint's matched queue. It owns each buffer for as long as the library may touch it.

use std::ops::Range;
use std::time::Instant;
use std::{mem, ptr};

use slab::Slab;

use super::calls::{Calls, Code, Handle, OK};
use super::endpoint::{Closing, Endpoint, Remote};
use super::library::Error;
use crate::region::Region;
use crate::transport::Fault;

/// Each request carries a note of type `N`, which comes back when it finishes.
pub struct Queue<C: Calls, N> {
    endpoint: Endpoint<C>,
    handle: Handle,
    requests: Slab<Request<N>>,
    /// The request last peeked. Freeing it can wait until its news has been passed on.
    peeked: Handle,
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

pub struct Finished<N> {
    pub note: N,
    pub buffer: Vec<u8>,
    /// A receive's tag, and the bytes that it stored.
    pub tag: u64,
    pub len: usize,
    code: Code,
}

impl<N> Finished<N> {
    pub fn succeeded(&self) -> bool {
        self.code == OK
    }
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
            peeked: ptr::null_mut(),
        })
    }

    pub fn endpoint(&mut self) -> &mut Endpoint<C> {
        &mut self.endpoint
    }

    /// Sends `buffer[span]`, and returns whether that has finished already. If not, the buffer is
    /// taken until it has.
    #[inline]
    pub fn send(
        &mut self,
        to: Remote,
        tag: u64,
        buffer: &mut Vec<u8>,
        span: Range<usize>,
        note: N,
    ) -> Result<bool, Error> {
        let bytes = &buffer[span];
        // SAFETY: the buffer is kept below, unless the request has finished.
        let handle = unsafe { self.start_send(to, tag, bytes.as_ptr(), bytes.len()) }?;
        // SAFETY: the request is live, and is not kept if this frees it.
        match unsafe { self.calls().test(handle) } {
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

    /// Receives the next message whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub fn receive(
        &mut self,
        tag: u64,
        mask: u64,
        mut buffer: Vec<u8>,
        note: N,
    ) -> Result<(), Error> {
        // SAFETY: the buffer is kept below.
        let handle = unsafe { self.start_receive(tag, mask, buffer.as_mut_ptr(), buffer.len()) }?;
        self.keep(handle, buffer, true, note);
        Ok(())
    }

    /// Receives the message with exactly this tag into a region of less than 4 GiB.
    pub fn receive_region(&mut self, tag: u64, into: Region, note: N) -> Result<(), Error> {
        // SAFETY: a region is valid until its transfer is reported over.
        let handle = unsafe { self.start_receive(tag, u64::MAX, into.start(), into.size()) }?;
        self.keep(handle, Vec::new(), true, note);
        Ok(())
    }

    /// Takes the oldest finished request. If there is none, the library makes progress first.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Finished<N>> {
        self.free_peeked();
        // SAFETY: the queue is open.
        let (handle, status) = unsafe { self.calls().ipeek(self.handle) }?;
        self.peeked = handle;
        let Request { buffer, note, .. } = self.requests.try_remove(status.context)?;
        Some(Finished {
            note,
            buffer,
            tag: status.tag,
            len: status.len,
            code: status.code,
        })
    }

    /// Makes progress, whether or not any request has finished.
    pub fn poll(&mut self) {
        // SAFETY: the endpoint is open.
        unsafe { self.calls().poll(self.endpoint.handle) };
    }

    /// Withdraws the chosen receives, except those already matched, and returns their notes.
    pub fn cancel(&mut self, is_chosen: impl Fn(&N) -> bool) -> Vec<N> {
        let calls = &self.endpoint.library.calls;
        let withdraw = |request: &Request<N>| {
            // SAFETY: the request is a live receive, and is removed below if this frees it.
            unsafe { calls.cancel(request.handle) && calls.test(request.handle).is_some() }
        };
        let requests = self.requests.iter();
        let withdrawn: Vec<_> = requests
            .filter(|(_, request)| request.is_receive && is_chosen(&request.note))
            .filter_map(|(key, request)| withdraw(request).then_some(key))
            .collect();
        let remove = |key| self.requests.remove(key).note;
        withdrawn.into_iter().map(remove).collect()
    }

    /// Closes the queue and its endpoint: gracefully until `deadline`, then by force.
    pub fn close(mut self, deadline: Instant) -> Closing {
        self.release(deadline)
    }

    fn release(&mut self, deadline: Instant) -> Closing {
        self.free_peeked();
        self.cancel(|_| true);
        let requests = self.requests.drain();
        let buffers: Vec<_> = requests.map(|request| request.buffer).collect();
        if buffers.iter().any(Vec::is_empty) && C::GENERATION.longest_close.is_none() {
            // A close left running would go on using a region after its owner had it back.
            mem::forget(buffers);
            return self.endpoint.abandon();
        }
        if C::GENERATION.finalizes_queue {
            // SAFETY: the queue is open, and is not used again.
            unsafe { self.calls().mq_finalize(self.handle) };
        }
        self.endpoint.close(deadline, buffers)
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
    /// As for `start_send`, and the memory must be writable.
    #[inline]
    unsafe fn start_receive(
        &mut self,
        tag: u64,
        mask: u64,
        start: *mut u8,
        len: usize,
    ) -> Result<Handle, Error> {
        let (calls, key) = (self.calls(), self.requests.vacant_key());
        // SAFETY: the queue is open. The caller vouches for the memory.
        unsafe { calls.irecv(self.handle, tag, mask, (start, short(len)), key) }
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
