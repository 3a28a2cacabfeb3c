//! Follows one call of the program's.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::buffers::Footprint;
use super::checker::{self, Checker};
use super::ending::NAP;
use super::operations::Operation;
use super::queries;
use crate::diagnose::check::{Amount, Finding, Id, Label, Route, Rule, Side};
use crate::engine::PeerId;
use crate::openmpi::abi::ffi;
use crate::openmpi::lock::{lock, lock_if_open};
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm;
use crate::openmpi::p2p::observer::{Form, Observer};
use crate::openmpi::p2p::request::{Kind, Request, Send};
use crate::openmpi::p2p::{pml, trail};
use crate::openmpi::plugin::Plugin;

const LINGER: Duration = Duration::from_secs(1);

static SERIAL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The checked calls that this thread is in. What starts inside another is Open MPI's own.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static MUST_LINGER: Cell<bool> = const { Cell::new(false) };
}

/// `Checked` is the checker's observer. Dropping it ends the call, and needs the lock free.
pub struct Checked {
    is_nested: bool,
    is_ready: bool,
    /// The program's send or collective, until it is given a request.
    pub(super) operation: Option<Operation>,
    label: Option<(PeerId, Label)>,
    /// The requests that may end in this call.
    awaited: Vec<Awaited>,
    /// A later operation belongs to another call.
    last_serial: u64,
    /// What must be dropped with the lock free.
    pub(super) spent: Vec<Operation>,
}

struct Awaited {
    request: AnyRequest,
    /// Its handle in the caller's array. A blocking receive has none.
    place: *const AnyRequest,
    is_persistent: bool,
}

pub(super) fn with<T>(plugin: &mut Plugin, work: impl FnOnce(&mut Checker) -> T) -> Option<T> {
    checker::with(&mut plugin.worker, &plugin.names, |it, _| work(it))
}

/// Keeps this thread's call from returning for a while.
pub(super) fn linger() {
    MUST_LINGER.set(true);
}

fn is_point_to_point(name: &str) -> bool {
    let name = name.trim_start_matches("MPI_");
    let name = name.trim_end_matches("_init").trim_end_matches("_replace");
    let endings = ["send", "Send", "recv", "Recv"];
    // The partitioned calls have a layer of their own above ours.
    !name.contains('_') && !name.starts_with('P') && endings.iter().any(|it| name.ends_with(it))
}

impl Checker {
    /// `None` unless the program itself has called one of the functions that `is_meant` picks.
    pub(super) fn call(&mut self, is_meant: impl FnOnce(&str) -> bool) -> Option<Id> {
        let (call, name, is_new) = self.here();
        if is_new {
            queries::watch();
        }
        is_meant(name).then_some(call)
    }

    pub(super) fn measure(&mut self, data: Data) -> (Amount, Option<Arc<Footprint>>) {
        let (amount, layout) = self.datatypes.amount(data, &mut self.ledger.catalog);
        (amount, Footprint::of(data, layout).map(Arc::new))
    }

    /// Returns its serial number.
    pub(super) fn begin(&mut self, handle: usize, checksum: Option<u32>) -> u64 {
        let overlap = self.operations.begin(handle);
        self.find_misuse(overlap);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed) + 1;
        if let Some(it) = self.operations.get(handle) {
            (it.serial, it.posted, it.checksum) = (serial, self.ledger.now(), checksum);
        }
        serial
    }

    pub(super) fn find_misuse(&mut self, finding: Option<Finding>) {
        (self.ledger.findings).extend(finding.filter(|_| !queries::is_blind()));
    }
}

impl Checked {
    /// Whether the job is being checked.
    #[inline(always)]
    pub fn is_on() -> bool {
        trail::is_kept()
    }

    pub(super) fn enter() -> Self {
        Self {
            is_nested: DEPTH.replace(DEPTH.get() + 1) > 0,
            is_ready: false,
            operation: None,
            label: None,
            awaited: Vec::new(),
            last_serial: SERIAL.load(Ordering::Relaxed),
            spent: Vec::new(),
        }
    }

    /// Whether the send that was described is a standard one of the program's own.
    pub fn is_standard_send(&self) -> bool {
        self.operation.is_some() && !self.is_ready
    }

    /// Gives an operation to its request.
    fn follow(&mut self, checker: &mut Checker, request: &Request, operation: Operation) {
        request.follow();
        let last = checker.operations.insert(request.raw().addr(), operation);
        self.spent.extend(last);
    }

    /// The program has been told that these are complete.
    fn complete(&mut self, plugin: &mut Plugin) -> Vec<(Side, Arc<Footprint>, u32)> {
        let mut sums = Vec::new();
        with(plugin, |checker| {
            for awaited in &self.awaited {
                let handle = awaited.request.raw().addr();
                let operation = checker.operations.get(handle);
                let Some(it) = operation.filter(|it| it.serial <= self.last_serial) else {
                    continue;
                };
                if let (Some(sum), Some(buffer)) = (it.checksum.take(), &it.buffers[0]) {
                    sums.push((it.side.clone(), buffer.clone(), sum));
                }
                match awaited.is_persistent {
                    true => checker.operations.settle(handle),
                    false => self.spent.extend(checker.operations.remove(handle)),
                }
            }
        });
        sums
    }

    fn end(&mut self) -> Option<()> {
        self.awaited.retain(Awaited::has_ended);
        let mut sums = Vec::new();
        if !self.awaited.is_empty() || trail::has_events() {
            sums = self.complete(&mut *lock_if_open()?);
        }
        for (send, buffer, sum) in &sums {
            if buffer.checksum() != Some(*sum) {
                with(&mut *lock_if_open()?, |checker| {
                    let wait = Side {
                        call: checker.here().0,
                        route: Route::Nowhere,
                        ..send.clone()
                    };
                    let (rule, sides) = (Rule::BufferChanged, vec![send.clone(), wait]);
                    checker.find_misuse(Some(Finding { rule, sides }));
                });
            }
        }
        // The mistake may end the job as soon as the call returns.
        if self.is_nested {
            return None;
        }
        let until = MUST_LINGER.take().then(|| Instant::now() + LINGER);
        while checker::is_waiting() || until.is_some_and(|until| Instant::now() < until) {
            std::thread::sleep(NAP);
            let mut plugin = lock_if_open()?;
            plugin.poll();
            with(&mut plugin, |_| ())?;
        }
        Some(())
    }
}

impl Awaited {
    fn has_ended(&self) -> bool {
        // SAFETY: the caller's array lasts as long as its call.
        let now = unsafe { self.place.as_ref() };
        now != Some(&self.request) || self.is_persistent && self.request.is_inactive()
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        self.end();
        DEPTH.set(DEPTH.get() - 1);
    }
}

impl Observer for Checked {
    fn of_message(_: c_int) -> Self {
        Self::enter()
    }

    fn of_requests(requests: &[AnyRequest]) -> Self {
        let is_followed = |request: AnyRequest| match pml::ours(request) {
            Some(ours) => ours.is_followed(),
            None => request.class() == (ffi::OMPI_REQUEST_COLL, false),
        };
        let active = (requests.iter()).filter(|it| !it.raw().is_null() && !it.is_inactive());
        let awaited = active.filter(|it| is_followed(**it)).map(|place| Awaited {
            request: *place,
            place,
            is_persistent: place.class().1,
        });
        let mut checked = Self::enter();
        checked.awaited = awaited.collect();
        checked
    }

    fn readying(&mut self) {
        self.is_ready = true;
    }

    fn describing(&mut self, send: &mut Send) {
        if self.is_nested || comm::is_internal(send.tag) {
            return;
        }
        let describe = |checker: &mut Checker| {
            let call = checker.call(is_point_to_point)?;
            let (amount, buffer) = checker.measure(send.data);
            let side = Side {
                rank: PeerId::SELF,
                call,
                amount: Some(amount),
                context: send.comm.context(),
                route: Route::To(send.comm.peer(send.rank), send.tag),
            };
            let mut operation = Operation::new(side, [buffer, None]);
            operation.is_ready = self.is_ready;
            Some(operation)
        };
        self.operation = with(&mut lock(), describe).flatten();
    }

    fn sending(&mut self, _: Send) {
        self.label = self.operation.as_ref().and_then(label);
    }

    fn keeps_request(&self) -> bool {
        self.operation.is_some()
    }

    fn made_send(&mut self, request: &'static Request, form: Form) {
        let Some(operation) = self.operation.take() else {
            return;
        };
        let buffer = operation.buffers[0].as_ref();
        let checksum = (buffer.filter(|_| form == Form::Nonblocking)).and_then(|it| it.checksum());
        with(&mut lock(), |checker| {
            self.follow(checker, request, operation);
            if form == Form::Nonblocking {
                checker.begin(request.raw().addr(), checksum);
            }
        });
    }

    fn made_receive(
        &mut self,
        plugin: &mut Plugin,
        request: &'static Request,
        data: Data,
        form: Form,
    ) {
        let asked = request.operation.get();
        if self.is_nested || comm::is_internal(asked.tag) {
            return;
        }
        // A ready send is seen to be early only if its label has been read by now.
        plugin.poll();
        with(plugin, |checker| {
            let call = checker.call(is_point_to_point)?;
            let (amount, buffer) = checker.measure(data);
            let tag = Some(asked.tag).filter(|&tag| tag != ffi::MPI_ANY_TAG);
            let side = Side {
                rank: PeerId::SELF,
                call,
                amount: Some(amount),
                context: request.comm().context(),
                route: Route::From(asked.peer(), tag),
            };
            self.follow(checker, request, Operation::new(side, [None, buffer]));
            request.arm();
            if form != Form::Persistent {
                self.last_serial = checker.begin(request.raw().addr(), None);
            }
            self.awaited
                .extend((form == Form::Blocking).then(|| Awaited {
                    request: request.view(),
                    place: ptr::null(),
                    is_persistent: false,
                }));
            Some(())
        });
    }

    fn starting(&mut self, request: &'static Request) {
        self.label = None;
        if !request.is_followed() {
            return;
        }
        let (handle, mut plugin) = (request.raw().addr(), lock());
        if request.operation.get().kind == Kind::Receive {
            request.arm();
        }
        plugin.poll();
        let buffer = with(&mut plugin, |checker| {
            let operation = checker.operations.get(handle)?;
            self.label = label(operation);
            operation.buffers[0].clone()
        });
        drop(plugin);
        let checksum = buffer.flatten().and_then(|it| it.checksum());
        with(&mut lock(), |checker| checker.begin(handle, checksum));
    }

    fn departing(&mut self, plugin: &mut Plugin) {
        if let Some((to, label)) = self.label {
            checker::with(&mut plugin.worker, &plugin.names, |checker, worker| {
                let overlap =
                    (self.operation.as_ref()).and_then(|it| checker.operations.overlap(it));
                checker.find_misuse(overlap);
                checker.label(worker, to, label);
            });
        }
    }

    /// A wait frees its requests before it ends, and then needs their buffers.
    fn freeing(request: &'static Request) {
        if let Some(mut plugin) = request.is_followed().then(lock_if_open).flatten() {
            let handle = request.raw().addr();
            let _buffers = with(&mut plugin, |checker| {
                checker.operations.settle(handle);
                let operation = checker.operations.get(handle).filter(|_| DEPTH.get() == 0);
                operation.map(|it| std::mem::take(&mut it.buffers))
            });
            drop(plugin);
        }
    }
}

fn label(send: &Operation) -> Option<(PeerId, Label)> {
    let Route::To(peer, tag) = send.side.route else {
        return None;
    };
    let label = Label {
        call: send.side.call,
        amount: send.side.amount?,
        context: send.side.context,
        tag,
        is_ready: send.is_ready,
    };
    Some((peer, label))
}
