//! Learns from a thread's stack which MPI call it is in, and who made the call.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::env;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use object::Object;

use super::call::{Call, is_library};
use super::elf::{self, Elf};
use super::memory::Memory;
use super::python::Interpreter;
use super::unwind::{Registers, Rule};

/// Enough for a collective that a file or a window began, in an unoptimised plugin.
const DEEPEST: usize = 96;
/// Several, as the nearest may be a library's that has no debug information.
const CALLERS: usize = 16;
/// How the names of Open MPI's files begin, the Fortran bindings' included.
const OPEN_MPI: [&str; 5] = ["libmpi", "libopen-", "libopen_mpi", "libmca_", "mca_"];
/// With no limit on the stack, glibc says that it reaches down to the heap.
const LARGEST_STACK: u64 = 64 << 30;
/// A recursive program starts from ever new depths, and may have many calls at one.
const MOST_DEPTHS: usize = 1024;
const TRAILS_PER_DEPTH: usize = 32;
/// It parts compiled frames from Python's in a key.
const SEPARATOR: u64 = 0;

type Map<K, V> = HashMap<K, V, BuildHasherDefault<WordHasher>>;

/// A `CallId` numbers the distinct calls that one [`Tracer`] has met, from 0.
pub type CallId = u32;

/// A `Tracer` finds the calls of whichever thread uses it. The first from each place costs some
/// system calls, and later ones a few loads for each frame.
pub struct Tracer {
    memory: Memory,
    steps: Map<u64, Step>,
    /// The exported function that holds each address.
    symbols: Map<u64, Option<String>>,
    /// By the words of a walk. Several walks may give one call.
    ids: Map<Box<[u64]>, CallId>,
    calls: Vec<Call>,
    ids_by_call: HashMap<Call, CallId>,
    key: Vec<u64>,
    /// Where the last walk found its return addresses, and those. Empty if any is off the stack.
    trail: Vec<(u64, u64)>,
    /// By the stack pointer that they start from, and the name.
    trails: Map<(u64, u64), Vec<Trail>>,
    has_met_new_code: bool,
    /// Whether a walk of Python's frames has led to a code object, which proves their layout.
    trusts_python: bool,
}

/// A `Trail` lets a stack be recognised with one load for each frame, none of which waits for another.
struct Trail {
    /// Each return address with its place, innermost first.
    words: Box<[(u64, u64)]>,
    /// The part of the key that they make.
    key: Box<[u64]>,
    /// The call, unless Python's frames have a part in it.
    id: CallId,
}

/// A `Step` is what is known of one return address.
#[derive(Clone, Copy)]
struct Step {
    rule: Option<Rule>,
    owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Plugin,
    OpenMpi,
    Python,
    Program,
}

impl Default for Tracer {
    fn default() -> Self {
        Self {
            memory: Memory::open(),
            steps: Map::default(),
            symbols: Map::default(),
            ids: Map::default(),
            calls: Vec::new(),
            ids_by_call: HashMap::new(),
            key: Vec::new(),
            trail: Vec::new(),
            trails: Map::default(),
            has_met_new_code: false,
            trusts_python: false,
        }
    }
}

impl Tracer {
    /// The calling thread's call, for one who asks only once.
    pub fn capture() -> Call {
        let mut tracer = Self::default();
        let id = tracer.here();
        tracer.calls.swap_remove(id as usize)
    }

    /// The calling thread's call.
    pub fn here(&mut self) -> CallId {
        self.before(None)
    }

    /// The same, for a thread that is about to enter the MPI function of this name, if one is given.
    #[inline(never)]
    pub fn before(&mut self, name: Option<&'static str>) -> CallId {
        let (frame, stack) = (Registers::here(), own_stack());
        let live = frame.sp..if stack.contains(&frame.sp) {
            stack.end
        } else {
            0
        };
        let start = (frame.sp, name.map_or(0, |it| it.as_ptr().addr() as u64));
        let is_there = |&(place, word): &(u64, u64)| read_live(&live, place) == Some(word);
        let mut trails = self.trails.get(&start).into_iter().flatten();
        let trail = trails.find(|trail| trail.words.iter().all(is_there));
        self.key.clear();
        match trail {
            Some(trail) if Interpreter::get().is_none() => trail.id,
            Some(trail) => {
                self.key.extend_from_slice(&trail.key);
                self.identify(name)
            }
            None => self.find(frame, &live, start, name),
        }
    }

    #[inline(never)]
    fn find(
        &mut self,
        frame: Registers,
        live: &Range<u64>,
        start: (u64, u64),
        name: Option<&str>,
    ) -> CallId {
        self.key.push(start.1);
        self.walk(frame, live);
        let (len, id) = (self.key.len(), self.identify(name));
        if !self.trail.is_empty() && self.trails.len() < MOST_DEPTHS {
            let trails = self.trails.entry(start).or_default();
            if trails.len() < TRAILS_PER_DEPTH {
                let (words, key) = (self.trail[..].into(), self.key[..len].into());
                trails.push(Trail { words, key, id });
            }
        }
        id
    }

    /// Adds Python's frames to a key that has the compiled ones, and looks it up.
    fn identify(&mut self, name: Option<&str>) -> CallId {
        if let Some(python) = Interpreter::get() {
            let read = |address: u64| match self.trusts_python {
                // SAFETY: it is a field of this thread's state or of one of its frames, which stay
                // while the thread is here.
                true => Some(unsafe { (address as *const u64).read_volatile() }),
                false => self.memory.word(address),
            };
            self.key.push(SEPARATOR);
            python.walk(read, &mut self.key);
        }
        match self.ids.get(&self.key[..]) {
            Some(&id) => id,
            None => self.add(name),
        }
    }

    pub fn call(&self, id: CallId) -> &Call {
        &self.calls[id as usize]
    }

    /// Whether a walk since the last call has led into a library that was loaded late.
    pub fn has_met_new_code(&mut self) -> bool {
        std::mem::take(&mut self.has_met_new_code)
    }

    /// `frame` is that of a function further up this thread's stack.
    fn walk(&mut self, mut frame: Registers, live: &Range<u64>) {
        let (mut callers, mut is_on_stack) = (0, true);
        self.trail.clear();
        for _ in 0..DEEPEST {
            let step = match self.steps.get(&frame.pc) {
                Some(&step) => step,
                None => self.learn(frame.pc),
            };
            if step.owner != Owner::Plugin {
                self.key.push(frame.pc);
            }
            callers += usize::from(step.owner == Owner::Program);
            if step.owner == Owner::Python || callers == CALLERS {
                break;
            }
            let last = Cell::new((0, 0));
            let read = |place: u64| {
                let word = read_live(live, place).or_else(|| self.memory.word(place))?;
                last.set((place, word));
                Some(word)
            };
            match step.rule.and_then(|rule| rule.caller(frame, read)) {
                Some(caller) if caller.pc != SEPARATOR => frame = caller,
                _ => break,
            }
            self.trail.push(last.get());
            is_on_stack &= live.contains(&last.get().0);
        }
        if !is_on_stack {
            self.trail.clear();
        }
    }

    #[cold]
    fn learn(&mut self, pc: u64) -> Step {
        self.has_met_new_code |= self.memory.learn(pc);
        let path = |address| self.memory.code_at(address).map(|it| it.name.as_str());
        let (here, python) = (path(pc), Interpreter::get().map(Interpreter::address));
        let owner = match here {
            None => Owner::Program,
            _ if here == python.and_then(path) => Owner::Python,
            Some(path) if env::current_exe().is_ok_and(|it| it.as_os_str() == path) => {
                Owner::Program
            }
            _ if here == path(Registers::here().pc) => Owner::Plugin,
            Some(path) if is_library(path, &OPEN_MPI) => Owner::OpenMpi,
            _ => Owner::Program,
        };
        let rule = Rule::find(&self.memory, pc);
        self.steps.insert(pc, Step { rule, owner });
        Step { rule, owner }
    }

    /// Names the walk that has just been made.
    #[cold]
    fn add(&mut self, name: Option<&str>) -> CallId {
        let key: Box<[u64]> = self.key[..].into();
        let mut parts = key[1..].splitn(2, |&word| word == SEPARATOR);
        let mut call = self.compiled(parts.next().unwrap_or_default());
        call.name = call.name.or(name.map(String::from));
        if let Some(python) = Interpreter::get() {
            let frames = parts.next().unwrap_or_default().chunks_exact(2);
            let frames = frames.filter_map(|it| python.frame(&self.memory, it[0], it[1]));
            call.script = frames.collect();
            self.trusts_python |= !call.script.is_empty();
            call.is_after_script &= call.script.is_empty();
        }
        let id = *self.ids_by_call.entry(call).or_insert_with_key(|call| {
            self.calls.push(call.clone());
            self.calls.len() as CallId - 1
        });
        self.ids.insert(key, id);
        id
    }

    fn compiled(&mut self, frames: &[u64]) -> Call {
        let mut call = Call::default();
        for &pc in frames {
            let owner = self.steps[&pc].owner;
            if owner == Owner::Python {
                // `MPI_Finalize` may have left no frame of its own.
                call.is_after_script = call.internals.iter().any(|it| it == "ompi_mpi_finalize");
                break;
            }
            let symbol = call.callers.is_empty().then(|| self.symbol(pc)).flatten();
            match symbol {
                // Open MPI makes some MPI calls itself, and a profiling tool may wrap them all.
                Some(name) if name.starts_with("MPI_") => {
                    if owner == Owner::OpenMpi {
                        call.entered = Some(name.clone());
                    }
                    call.name = Some(name);
                }
                _ if owner == Owner::OpenMpi => call.internals.extend(symbol),
                _ => call.callers.extend(self.memory.site(pc)),
            }
        }
        call
    }

    /// The exported function that holds an address, by its name in C if it is one of MPI's.
    fn symbol(&mut self, pc: u64) -> Option<String> {
        let find = || {
            let site = self.memory.site(pc)?;
            let bytes = elf::map(&site.object)?;
            let file = Elf::parse(&*bytes).ok()?;
            let address = elf::address_of(&file, site.offset)?;
            let names = Vec::from_iter(elf::names_at(file.dynamic_symbols(), address));
            let in_c = names.iter().find_map(|name| c_name(name));
            in_c.or(names.first().copied()).map(String::from)
        };
        self.symbols.entry(pc).or_insert_with(find).clone()
    }
}

/// `MPI_Recv` for `PMPI_Recv`, and for the Fortran bindings' `MPI_Recv_f` and `MPI_Recv_f08`.
fn c_name(symbol: &str) -> Option<&str> {
    let name = symbol.strip_prefix('P').unwrap_or(symbol);
    let name = name.trim_end_matches("_f08").trim_end_matches("_f");
    (name.starts_with("MPI_") && name.contains(char::is_lowercase)).then_some(name)
}

/// `live` must reach from a frame of the calling thread's to the top of its own stack, or be empty.
#[inline(always)]
fn read_live(live: &Range<u64>, address: u64) -> Option<u64> {
    // SAFETY: all that lies between a frame and the top of its stack is mapped.
    (live.contains(&address) && address.is_multiple_of(8))
        .then(|| unsafe { (address as *const u64).read_volatile() })
}

/// The stack that this thread was given. A coroutine runs on another.
fn own_stack() -> Range<u64> {
    thread_local!(static STACK: OnceCell<Range<u64>> = const { OnceCell::new() });
    let find = || {
        let (mut start, mut len) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are read and destroyed only once they have been filled in.
        unsafe {
            let mut attributes = std::mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut start, &mut len);
                libc::pthread_attr_destroy(&mut attributes);
            }
        }
        let end = (start.addr() + len) as u64 & !7;
        end.saturating_sub(LARGEST_STACK.min(len as u64))..end
    };
    STACK.with(|stack| stack.get_or_init(find).clone())
}

/// A `WordHasher` hashes addresses, for which the default would cost more than the walk.
#[derive(Default)]
struct WordHasher(u64);

impl Hasher for WordHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for word in bytes.chunks_exact(8) {
            let word = u64::from_ne_bytes(word.try_into().unwrap_or_default());
            self.0 = (self.0.rotate_left(26) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        }
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}
