//! The checker's state, and its dealings with the engine and the user.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::datatypes::Datatypes;
use super::operations::Operations;
use crate::diagnose::check::{Id, Label, Ledger, Match, Naming, Note, Route, Teller};
use crate::diagnose::stack::Tracer;
use crate::engine::{Envelope, PeerId};
use crate::openmpi::abi::ProcessName;
use crate::openmpi::objects::comm;
use crate::openmpi::output::names::Names;
use crate::openmpi::output::{log, say};
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::trail::{self, Event};
use crate::worker::Worker;

/// Taken under the plugin's lock, while there is a plugin.
static CHECKER: Mutex<Option<Checker>> = Mutex::new(None);
static IS_WAITING: AtomicBool = AtomicBool::new(false);
static PRINTED: AtomicUsize = AtomicUsize::new(0);

/// The checker is all that a rank keeps under `check`.
#[derive(Default)]
pub struct Checker {
    pub ledger: Ledger,
    pub teller: Teller,
    pub operations: Operations,
    pub datatypes: Datatypes,
    /// The ranks that have nothing more for this one to print.
    pub done: HashSet<PeerId>,
    tracer: Tracer,
    /// By the tracer's numbers.
    calls: Vec<Id>,
    /// The peers whose queues may hold a cancelled send, which will take no number.
    unnumbered: HashSet<PeerId>,
}

// SAFETY: its pointers are to Open MPI's datatypes and the program's buffers, and none of those
// belongs to a thread.
unsafe impl Send for Checker {}

/// Call it as the MTL starts.
pub fn start(is_on: bool) {
    trail::keep(is_on);
    *state() = is_on.then(Checker::default);
}

/// Open MPI has ended by now, so the datatypes that are still held must not be released.
pub fn stop() {
    trail::keep(false);
    std::mem::forget(state().take().map(|checker| checker.operations));
}

/// Judges what has arrived, and answers it. Any thread may call it, with the plugin's lock.
pub fn serve(worker: &mut Worker<Completions>, names: &Names) {
    if trail::is_kept() {
        with(worker, names, |_, _| ());
    }
}

/// Whether a finding of this rank's has yet to be printed.
pub fn is_waiting() -> bool {
    IS_WAITING.load(Ordering::Relaxed)
}

/// Brings the checker up to date, lends it, and then sends and prints what it has to say.
pub fn with<T>(
    worker: &mut Worker<Completions>,
    names: &Names,
    work: impl FnOnce(&mut Checker, &Worker<Completions>) -> T,
) -> Option<T> {
    let mut state = state();
    let checker = state.as_mut()?;
    if trail::has_events() {
        (trail::take().into_iter()).for_each(|event| checker.hear(event, names));
    }
    let result = work(checker, worker);
    checker.speak(worker, names);
    Some(result)
}

fn state() -> MutexGuard<'static, Option<Checker>> {
    CHECKER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Checker {
    /// The calling thread's call, the function of Open MPI's that it entered, and whether it is new.
    pub fn here(&mut self) -> (Id, &str, bool) {
        let number = self.tracer.here();
        let (call, is_new) = (
            self.tracer.call(number),
            number as usize == self.calls.len(),
        );
        if is_new {
            self.calls.push(self.ledger.catalog.add_call(call));
        }
        let name = call.entered.as_deref().unwrap_or_default();
        let name = name.strip_suffix("_c").unwrap_or(name);
        (self.calls[number as usize], name, is_new)
    }

    /// Describes the next message to a peer. That must start before the plugin's lock is freed.
    pub fn label(&mut self, worker: &Worker<Completions>, to: PeerId, label: Label) {
        let (number, is_behind_others) = worker.engine().next_number(to);
        if !self.unnumbered.is_empty() && !is_behind_others {
            self.unnumbered.remove(&to);
        }
        if !self.unnumbered.contains(&to) {
            self.ledger.label(to, number, label);
        }
    }

    fn hear(&mut self, event: Event, names: &Names) {
        match event {
            Event::Note(from, bytes) => {
                match Note::decode(&bytes).and_then(|note| self.ledger.take(from, note)) {
                    Some(Note::Done) => _ = self.done.insert(from),
                    Some(note) => self.teller.take(from, note),
                    None => {}
                }
            }
            Event::Matched(handle, envelope, number) => {
                self.judge(handle, envelope, number, names);
            }
            Event::Cancelling(peer) => _ = self.unnumbered.insert(peer),
        }
    }

    fn judge(
        &mut self,
        handle: usize,
        envelope: Envelope,
        number: u64,
        names: &Names,
    ) -> Option<()> {
        let (receive, Envelope { key, len }) = (self.operations.get(handle)?, envelope);
        let from = match receive.side.route {
            Route::From(Some(peer), _) => peer,
            _ => names.living(key.context())?.source(key.source() as c_int)?,
        };
        let message = Match {
            from,
            number,
            tag: comm::tag(key),
            len: len as u64,
        };
        self.ledger.matched(&receive.side, receive.posted, message);
        Some(())
    }

    fn speak(&mut self, worker: &mut Worker<Completions>, names: &Names) {
        let Self { ledger, teller, .. } = self;
        for (to, note) in ledger.outbox.drain(..) {
            worker.post_note(to, note.encode());
        }
        if !ledger.findings.is_empty() {
            let first = names.peer_named(ProcessName {
                rank: 0,
                ..names.us
            });
            teller.printer = first.filter(|&it| it != PeerId::SELF && worker.engine().is_open(it));
            for finding in ledger.findings.drain(..) {
                teller.find(&finding, &ledger.catalog, names);
            }
        }
        if teller.is_waiting() {
            teller.expire(Instant::now());
        }
        teller.texts.drain(..).for_each(|text| print(&text));
        if !teller.outbox.is_empty() || teller.is_waiting() {
            for (to, note) in teller.outbox.drain(..) {
                worker.send_note(to, note.encode());
            }
            worker.flush_notes();
        }
        IS_WAITING.store(teller.is_waiting(), Ordering::Relaxed);
    }
}

impl Naming for Names {
    fn rank(&self, peer: PeerId) -> String {
        self.peer(peer)
    }

    fn comm(&self, context: u32) -> String {
        Names::comm(self, context)
    }
}

/// A rank that prints a finding ends with a failure, once the program has done all its work.
fn print(text: &str) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn fail(status: c_int, process: *mut c_void) {
        // A forked child has the handler too.
        if status & 0xFF == 0 && process.addr() == std::process::id() as usize {
            let mistakes = say::count(PRINTED.load(Ordering::Relaxed), "mistake");
            log::print(&format!("The check found {mistakes}, so the job fails."));
            // SAFETY: glibc lets a handler exit anew. It runs the other handlers as it would have.
            unsafe { libc::exit(1) };
        }
    }
    log::print(text);
    if PRINTED.fetch_add(1, Ordering::Relaxed) == 0 {
        let process = std::ptr::without_provenance_mut(std::process::id() as usize);
        // SAFETY: the plugin is never unloaded.
        unsafe { on_exit(fail, process) };
    }
}
