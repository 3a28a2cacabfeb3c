//! A model of the adapter's device, with the limits that the libraries' sources give it.
//!
//! A message is delivered, and acknowledged, only when its receiver polls. Where the real library
//! would spin, the model panics.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{ptr, slice};

use super::calls::{Calls, Code, Handle, OK, Opener, SendPools, Status, Tag, Trouble};
use super::generation::{Generation, PSM2};
use super::process::{Library, Slot};

const FLOW_CREDITS: usize = 64;
pub const UNREACHABLE: Code = 1;

/// Its endpoints' ids, handles and queues are their places, counted from 1.
#[derive(Clone, Default)]
pub struct Model {
    wire: Arc<Mutex<Wire>>,
    /// Connecting waits while a test holds this.
    pub gate: Arc<Mutex<()>>,
}

#[derive(Default)]
pub struct Wire {
    endpoints: Vec<Endpoint>,
    /// Each one's endpoint, and its status once it has finished.
    requests: Vec<(usize, Option<Status>)>,
    is_connecting: bool,
    pub connect_code: Code,
    pub connect_timeout_ns: i64,
}

struct Endpoint {
    arriving: VecDeque<Message>,
    unexpected: VecDeque<Message>,
    posted: Vec<Receive>,
    finished: VecDeque<usize>,
    /// What is free of them.
    pools: SendPools,
}

struct Message {
    from: usize,
    tag: Tag,
    bytes: Vec<u8>,
    /// That of a nonblocking send, with its context.
    request: Option<(usize, usize)>,
}

struct Receive {
    request: usize,
    tag: Tag,
    mask: Tag,
    into: usize,
    context: usize,
}

impl Model {
    pub fn library(&self) -> Arc<Library<Self>> {
        Slot::new().get_or_start(|| Ok(self.clone())).unwrap()
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap_or_else(|error| error.into_inner())
    }

    fn call(&self) -> MutexGuard<'_, Wire> {
        let wire = self.wire();
        assert!(!wire.is_connecting, "it would spin on the library's lock");
        wire
    }
}

impl Wire {
    fn at(&mut self, id: usize) -> &mut Endpoint {
        &mut self.endpoints[id - 1]
    }

    fn new_request(&mut self, endpoint: Handle) -> usize {
        self.requests.push((endpoint.addr(), None));
        self.requests.len()
    }

    fn finish(&mut self, request: usize, tag: Tag, len: usize, context: usize) {
        let (endpoint, status) = &mut self.requests[request - 1];
        let (endpoint, code) = (*endpoint, OK);
        *status = Some(Status {
            tag,
            len,
            code,
            context,
        });
        self.at(endpoint).finished.push_back(request);
    }

    fn transmit(&mut self, to: Handle, message: Message) {
        let arriving = &mut self.at(to.addr()).arriving;
        let flow = arriving.iter().filter(|other| other.from == message.from);
        assert!(flow.count() < FLOW_CREDITS, "it would spin for the flow");
        arriving.push_back(message);
    }

    fn progress(&mut self, id: usize) {
        while let Some(message) = self.at(id).arriving.pop_front() {
            match message.request {
                Some((request, context)) => self.finish(request, message.tag, 0, context),
                None => {
                    let pools = &mut self.at(message.from).pools;
                    pools.descriptors += 1;
                    pools.buffers += u32::from(message.bytes.len() > pools.immediate as usize);
                }
            }
            self.at(id).unexpected.push_back(message);
        }
        for message in std::mem::take(&mut self.at(id).unexpected) {
            let (posted, len) = (&mut self.at(id).posted, message.bytes.len());
            match (posted.iter()).position(|it| (it.tag.low ^ message.tag.low) & it.mask.low == 0) {
                Some(place) => {
                    let receive = posted.remove(place);
                    let into = ptr::with_exposed_provenance_mut(receive.into);
                    // SAFETY: the receive's memory is lent until it finishes, and no test sends
                    // more than its receiver has posted.
                    unsafe { ptr::copy_nonoverlapping(message.bytes.as_ptr(), into, len) };
                    self.finish(receive.request, message.tag, len, receive.context);
                }
                None => self.at(id).unexpected.push_back(message),
            }
        }
    }
}

/// # Safety
/// The memory must be readable.
unsafe fn message(from: Handle, tag: &Tag, (start, len): (*const u8, u32)) -> Message {
    // SAFETY: the caller says so.
    let bytes = unsafe { slice::from_raw_parts(start, len as usize) }.to_vec();
    let (from, request) = (from.addr(), None);
    Message {
        from,
        tag: *tag,
        bytes,
        request,
    }
}

fn handle(number: usize) -> Handle {
    ptr::without_provenance_mut(number)
}

impl Calls for Model {
    /// Other tests of this process watch PSM2's own variable.
    const GENERATION: &'static Generation = &Generation {
        devices_variable: "TAGMQ_MODEL_DEVICES",
        ..PSM2
    };
    const VERSION: (c_int, c_int) = (2, 0);

    fn load() -> Result<Self, String> {
        Ok(Self::default())
    }

    fn trouble(code: Code) -> Trouble {
        [Trouble::Other, Trouble::SameAdapter][usize::from(code == UNREACHABLE)]
    }

    fn describe(&self, code: Code) -> String {
        format!("error {code}")
    }

    unsafe fn init(&self, _: &mut c_int, _: &mut c_int) -> Code {
        OK
    }

    unsafe fn register_handler(&self) -> Code {
        OK
    }

    unsafe fn finalize(&self) -> Code {
        OK
    }

    unsafe fn num_devunits(&self, units: &mut u32) -> Code {
        *units = 1;
        OK
    }

    unsafe fn ep_open(&self, _: &[u8; 16], how: Opener) -> Result<(Handle, u64), Code> {
        let endpoints = &mut self.wire().endpoints;
        endpoints.push(Endpoint {
            arriving: VecDeque::new(),
            unexpected: VecDeque::new(),
            posted: Vec::new(),
            finished: VecDeque::new(),
            pools: how.pools,
        });
        Ok((handle(endpoints.len()), endpoints.len() as u64))
    }

    unsafe fn ep_close(&self, _: Handle, _: bool, _: i64) -> Code {
        OK
    }

    unsafe fn share_memory(&self, _: Handle, _: u64) -> bool {
        false
    }

    unsafe fn ep_connect(&self, _: Handle, ids: &[u64], ns: i64) -> (Code, Vec<(Code, Handle)>) {
        self.call().is_connecting = true;
        drop(self.gate.lock());
        let mut wire = self.wire();
        (wire.is_connecting, wire.connect_timeout_ns) = (false, ns);
        let each = ids
            .iter()
            .map(|&id| (wire.connect_code, handle(id as usize)));
        (wire.connect_code, each.collect())
    }

    unsafe fn poll(&self, endpoint: Handle) {
        self.call().progress(endpoint.addr());
    }

    unsafe fn mq_init(&self, endpoint: Handle) -> Result<Handle, Code> {
        Ok(endpoint)
    }

    unsafe fn mq_finalize(&self, _: Handle) -> Code {
        OK
    }

    unsafe fn send(&self, queue: Handle, to: Handle, tag: &Tag, memory: (*const u8, u32)) -> Code {
        let mut wire = self.call();
        let pools = &mut wire.at(queue.addr()).pools;
        let buffers = u32::from(memory.1 > pools.immediate);
        assert!(pools.descriptors > 0, "it would spin for a descriptor");
        assert!(pools.buffers >= buffers, "it would spin for a buffer");
        (pools.descriptors, pools.buffers) = (pools.descriptors - 1, pools.buffers - buffers);
        // SAFETY: the memory is lent for the call.
        wire.transmit(to, unsafe { message(queue, tag, memory) });
        OK
    }

    unsafe fn isend(
        &self,
        queue: Handle,
        to: Handle,
        tag: &Tag,
        memory: (*const u8, u32),
        _flags: u32,
        context: usize,
    ) -> Result<Handle, Code> {
        let mut wire = self.call();
        let request = wire.new_request(queue);
        // SAFETY: the memory is lent until the request finishes.
        let mut message = unsafe { message(queue, tag, memory) };
        message.request = Some((request, context));
        wire.transmit(to, message);
        Ok(handle(request))
    }

    unsafe fn irecv(
        &self,
        queue: Handle,
        tag: &Tag,
        mask: &Tag,
        (into, _): (*mut u8, u32),
        context: usize,
    ) -> Result<Handle, Code> {
        let mut wire = self.call();
        let (request, into) = (wire.new_request(queue), into.expose_provenance());
        let receive = Receive {
            request,
            tag: *tag,
            mask: *mask,
            into,
            context,
        };
        wire.at(queue.addr()).posted.push(receive);
        Ok(handle(request))
    }

    unsafe fn ipeek(&self, queue: Handle) -> Option<(Handle, Status)> {
        let mut wire = self.call();
        wire.progress(queue.addr());
        let request = *wire.at(queue.addr()).finished.front()?;
        Some((handle(request), wire.requests[request - 1].1?))
    }

    unsafe fn free(&self, _: Handle, request: Handle) {
        // SAFETY: the model's requests are only numbers.
        unsafe { self.test(request) };
    }

    unsafe fn test(&self, request: Handle) -> Option<Status> {
        let mut wire = self.call();
        let (endpoint, status) = wire.requests[request.addr() - 1];
        let finished = &mut wire.at(endpoint).finished;
        finished.retain(|&other| other != request.addr());
        status
    }

    unsafe fn cancel(&self, request: Handle) -> bool {
        let (mut wire, request) = (self.call(), request.addr());
        let (endpoint, status) = wire.requests[request - 1];
        if status.is_none() {
            wire.at(endpoint).posted.retain(|it| it.request != request);
            wire.finish(request, Tag::default(), 0, 0);
        }
        status.is_none()
    }
}
