//! One open endpoint with all that it needs, and the operations posted on it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use super::library::{Library, Offer};
use super::sys::{self, fi_addr_t};
use crate::region::Region;
use crate::transport::Fault;

/// The most completions that one poll takes.
const BATCH: usize = 32;

const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const ERROR_WAITING: isize = -(sys::FI_EAVAIL as isize);
const ANYONE: fi_addr_t = u64::MAX;

/// Calls through an object's table of operations, as the headers' inline functions do.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),*)) => {
        match (*$table).$name {
            Some(function) => function($($argument),*) as isize,
            None => -(sys::FI_ENOSYS as isize),
        }
    };
}

/// `T` says what an operation is for, and comes back with its completion.
pub struct Endpoint<T> {
    // Dropped in this order: each object before those it was opened from or bound to.
    registrations: Vec<Option<Owned<sys::fid_mr>>>,
    endpoint: Owned<sys::fid_ep>,
    addresses: Owned<sys::fid_av>,
    queue: Owned<sys::fid_cq>,
    domain: Owned<sys::fid_domain>,
    _fabric: Owned<sys::fid_fabric>,
    contexts: Vec<Context>,
    tasks: Vec<Option<T>>,
    free: Vec<usize>,
    mr_mode: u32,
    name: Vec<u8>,
    offer: Offer,
}

// SAFETY: `FI_THREAD_DOMAIN` lets any thread use a domain's objects, one thread at a time.
unsafe impl<T: Send> Send for Endpoint<T> {}

#[derive(Clone, Copy)]
pub enum Verb {
    Send(fi_addr_t),
    Receive,
    SendTagged(fi_addr_t, u64),
    ReceiveTagged(u64),
}

/// Why an operation was not posted.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A queue is full, or the connection is still being made.
    Later,
    Error(i32),
}

/// The bytes received, or an error number.
pub type Outcome = Result<usize, i32>;

/// An operation's identity. Some providers keep their own state at its start.
#[repr(C)]
struct Scratch {
    provider: sys::fi_context2,
    index: usize,
}

/// Not a `Box`, since the provider writes to it behind our back.
struct Context(NonNull<Scratch>);

/// Any of libfabric's objects, which all begin with a `fid`.
struct Owned<O>(NonNull<O>);

impl<T: Copy> Endpoint<T> {
    pub fn open(offer: Offer) -> Result<Self, Fault> {
        Self::assemble(offer.domain().mr_mode as u32, offer)
    }

    /// Obeys `mr_mode` in place of the offer's own.
    pub fn assemble(mr_mode: u32, offer: Offer) -> Result<Self, Fault> {
        let (library, info, none) = (offer.library(), offer.as_ptr(), ptr::null_mut());
        let failed = |step: &'static str| {
            let offer = &offer;
            move |error| cannot_open(offer, step, error)
        };
        let mut queue_wanted = sys::fi_cq_attr {
            format: sys::FI_CQ_FORMAT_MSG,
            wait_obj: sys::FI_WAIT_NONE,
            ..Default::default()
        };
        let mut addresses_wanted = sys::fi_av_attr {
            type_: offer.domain().av_type,
            ..Default::default()
        };
        // SAFETY: each call is given live objects, and the arguments that its manual asks for.
        unsafe {
            let fabric = Owned::new(|out| {
                library.functions.fi_fabric((*info).fabric_attr, out, none) as isize
            });
            let fabric = fabric.map_err(failed("fi_fabric"))?;
            let parent = fabric.as_ptr();
            let domain = Owned::new(|out| call!((*parent).ops, domain(parent, info, out, none)));
            let domain = domain.map_err(failed("fi_domain"))?;
            let (parent, table) = (domain.as_ptr(), (*domain.as_ptr()).ops);
            let queue =
                Owned::new(|out| call!(table, cq_open(parent, &mut queue_wanted, out, none)));
            let queue = queue.map_err(failed("fi_cq_open"))?;
            let addresses =
                Owned::new(|out| call!(table, av_open(parent, &mut addresses_wanted, out, none)));
            let addresses = addresses.map_err(failed("fi_av_open"))?;
            let endpoint = Owned::new(|out| call!(table, endpoint(parent, info, out, none)));
            let endpoint = endpoint.map_err(failed("fi_endpoint"))?;
            (endpoint.bind(&addresses, 0))
                .and_then(|()| endpoint.bind(&queue, sys::FI_TRANSMIT | sys::FI_RECV))
                .and_then(|()| endpoint.enable())
                .map_err(failed("fi_enable"))?;
            let mut name = vec![0; 256];
            let (table, mut len) = ((*endpoint.as_ptr()).cm, name.len());
            check(call!(
                table,
                getname(endpoint.fid(), name.as_mut_ptr().cast(), &mut len)
            ))
            .map_err(failed("fi_getname"))?;
            name.truncate(len);
            Ok(Self {
                registrations: Vec::new(),
                endpoint,
                addresses,
                queue,
                domain,
                _fabric: fabric,
                contexts: Vec::new(),
                tasks: Vec::new(),
                free: Vec::new(),
                mr_mode,
                name,
                offer,
            })
        }
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn library(&self) -> &'static Library {
        self.offer.library()
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// `None` if `name` is not that of an endpoint like this one.
    pub fn insert(&mut self, name: &[u8]) -> Option<fi_addr_t> {
        if name.len() != self.name.len() {
            return None;
        }
        // Aligned and padded with zeroes, in case a damaged name claims to be of a longer kind.
        #[repr(align(16))]
        struct Padded([u8; 512]);
        let mut padded = Padded([0; 512]);
        padded.0[..name.len()].copy_from_slice(name);
        let (addresses, name, mut address) = (self.addresses.as_ptr(), padded.0.as_ptr(), ANYONE);
        // SAFETY: one name is read, and one address written.
        let inserted = unsafe {
            call!(
                (*addresses).ops,
                insert(addresses, name.cast(), 1, &mut address, 0, ptr::null_mut())
            )
        };
        (inserted == 1 && address != ANYONE).then_some(address)
    }

    /// # Safety
    /// `buffer` must stay valid until `task` completes or the endpoint is dropped. Meanwhile
    /// nothing may write to it, nor read it if this is a receive.
    #[inline]
    pub unsafe fn post(&mut self, verb: Verb, buffer: Region, task: T) -> Result<(), Refusal> {
        let index = self.free.pop().unwrap_or_else(|| self.add_context());
        let context = self.contexts[index].0.as_ptr().cast::<c_void>();
        let (ep, start, len) = (self.endpoint.as_ptr(), buffer.start().cast(), buffer.size());
        let status = match self.register(index, verb, buffer) {
            Err(error) => -(error as isize),
            // SAFETY: the caller vouches for the buffer, and the context rests until it completes.
            Ok(desc) => unsafe {
                match verb {
                    Verb::Send(to) => call!((*ep).msg, send(ep, start, len, desc, to, context)),
                    Verb::Receive => call!((*ep).msg, recv(ep, start, len, desc, ANYONE, context)),
                    Verb::SendTagged(to, tag) => {
                        call!((*ep).tagged, send(ep, start, len, desc, to, tag, context))
                    }
                    Verb::ReceiveTagged(tag) => {
                        call!(
                            (*ep).tagged,
                            recv(ep, start, len, desc, ANYONE, tag, 0, context)
                        )
                    }
                }
            },
        };
        if status == 0 {
            self.tasks[index] = Some(task);
            return Ok(());
        }
        self.release(index);
        Err(match status {
            AGAIN => Refusal::Later,
            error => Refusal::Error(-error as i32),
        })
    }

    /// Lets the provider work, and adds what has completed to `done`.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<(T, Outcome)>) {
        let mut entries = [MaybeUninit::<sys::fi_cq_msg_entry>::uninit(); BATCH];
        let queue = self.queue.as_ptr();
        // SAFETY: there is room for this many entries of the queue's format.
        let count = unsafe {
            call!(
                (*queue).ops,
                read(queue, entries.as_mut_ptr().cast(), BATCH)
            )
        };
        if count == ERROR_WAITING {
            return done.extend(self.take_error());
        }
        for entry in &entries[..count.max(0) as usize] {
            // SAFETY: the entry was just filled in, with a context that `post` gave.
            let (index, len) = unsafe {
                let entry = entry.assume_init_ref();
                ((*entry.op_context.cast::<Scratch>()).index, entry.len)
            };
            done.extend(self.complete(index, Ok(len)));
        }
    }

    /// Withdraws receives that nothing has matched yet. They complete with an error.
    pub fn cancel(&mut self, is_unwanted: impl Fn(T) -> bool) {
        for (task, context) in self.tasks.iter().zip(&self.contexts) {
            if task.is_some_and(&is_unwanted) {
                let (table, fid) = (self.endpoint.as_ptr(), self.endpoint.fid());
                // SAFETY: the context is that of an operation on this endpoint.
                unsafe { call!((*table).ops, cancel(fid, context.0.as_ptr().cast())) };
            }
        }
    }

    #[cold]
    fn take_error(&mut self) -> Option<(T, Outcome)> {
        let (queue, mut entry) = (self.queue.as_ptr(), sys::fi_cq_err_entry::default());
        // SAFETY: the entry is as long as the version that we asked for expects.
        unsafe { call!((*queue).ops, readerr(queue, &mut entry, 0)) };
        tracing::debug!(entry.err, entry.prov_errno, "an operation failed");
        // An error may belong to one of the provider's own operations.
        let is_its = |context: &Context| context.0.as_ptr().cast() == entry.op_context;
        let index = self.contexts.iter().position(is_its)?;
        self.complete(index, Err(entry.err.abs()))
    }

    #[inline]
    fn complete(&mut self, index: usize, outcome: Outcome) -> Option<(T, Outcome)> {
        let task = self.tasks[index].take()?;
        self.release(index);
        Some((task, outcome))
    }

    #[inline]
    fn release(&mut self, index: usize) {
        self.registrations[index] = None;
        self.free.push(index);
    }

    #[cold]
    fn add_context(&mut self) -> usize {
        let index = self.contexts.len();
        let provider = sys::fi_context2::default();
        let scratch = Box::leak(Box::new(Scratch { provider, index }));
        self.contexts.push(Context(scratch.into()));
        self.registrations.push(None);
        self.tasks.push(None);
        index
    }

    /// The buffer's descriptor, for a provider that insists on one.
    #[inline]
    fn register(&mut self, index: usize, verb: Verb, buffer: Region) -> Result<*mut c_void, i32> {
        if self.mr_mode & sys::FI_MR_LOCAL == 0 {
            return Ok(ptr::null_mut());
        }
        let access = match verb {
            Verb::Send(_) | Verb::SendTagged(..) => sys::FI_SEND,
            Verb::Receive | Verb::ReceiveTagged(_) => sys::FI_RECV,
        };
        let (start, len, key) = (buffer.start().cast(), buffer.size(), index as u64);
        let (domain, none) = (self.domain.fid(), ptr::null_mut());
        // SAFETY: the registration ends with the operation, and so before the buffer does.
        unsafe {
            let table = (*self.domain.as_ptr()).mr;
            let memory = Owned::new(|out| {
                call!(
                    table,
                    reg(domain, start, len, access.into(), 0, key, 0, out, none)
                )
            })?;
            if self.mr_mode & sys::FI_MR_ENDPOINT != 0 {
                memory
                    .bind(&self.endpoint, 0)
                    .and_then(|()| memory.enable())?;
            }
            Ok((*self.registrations[index].insert(memory).as_ptr()).mem_desc)
        }
    }
}

impl<O> Owned<O> {
    /// # Safety
    /// If `open` returns 0, it must have stored one of libfabric's objects.
    unsafe fn new(open: impl FnOnce(*mut *mut O) -> isize) -> Result<Self, i32> {
        let mut object = ptr::null_mut();
        check(open(&mut object))?;
        NonNull::new(object).map(Self).ok_or(libc::EINVAL)
    }

    fn bind<P>(&self, other: &Owned<P>, flags: u32) -> Result<(), i32> {
        // SAFETY: both objects are open.
        check(unsafe {
            call!(
                (*self.fid()).ops,
                bind(self.fid(), other.fid(), flags.into())
            )
        })
    }

    fn enable(&self) -> Result<(), i32> {
        let (command, none) = (sys::FI_ENABLE as _, ptr::null_mut());
        // SAFETY: the object is open, and this command takes no argument.
        check(unsafe { call!((*self.fid()).ops, control(self.fid(), command, none)) })
    }

    fn as_ptr(&self) -> *mut O {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }
}

impl<O> Drop for Owned<O> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        let status = unsafe { call!((*self.fid()).ops, close(self.fid())) };
        if status != 0 {
            tracing::debug!(status, "cannot close {}", std::any::type_name::<O>());
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and the endpoint that could use it is closed.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

fn check(status: isize) -> Result<(), i32> {
    if status == 0 {
        Ok(())
    } else {
        Err(-status as i32)
    }
}

fn cannot_open(offer: &Offer, step: &str, error: i32) -> Fault {
    let (provider, device) = (offer.provider(), offer.device());
    let reason = offer.library().describe(error);
    let cause = format!("libfabric's provider {provider} cannot open {device} ({step}: {reason})");
    Fault::new(cause, remedy(error))
}

pub fn remedy(error: i32) -> &'static str {
    match error {
        libc::EMFILE | libc::ENFILE => "raise the limit on open files (ulimit -n)",
        libc::ENOMEM => "raise the limits on memory (ulimit -l and -v)",
        _ => "run with FI_LOG_LEVEL=warn to see why, or set another ofi_provider",
    }
}
