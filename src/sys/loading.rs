//! Runs a fabric library's start-up without harm to the process, or to its other threads.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::with_signals_blocked;

/// Settings that a library takes only from the environment, while it starts.
#[derive(Default)]
pub struct Variables(Vec<Variable>);

struct Variable {
    name: &'static str,
    value: String,
    hides_users: bool,
}

impl Variables {
    /// For loading any library that may bring PSM's with it, as Debian's libfabric does. That one
    /// would take six signals.
    pub fn for_loading() -> Self {
        Self::default().unless_set("IPATH_NO_BACKTRACE", 1)
    }

    /// Adds one, unless the user has given it a value.
    #[must_use]
    pub fn unless_set(self, name: &'static str, value: impl ToString) -> Self {
        self.with(name, value.to_string(), false)
    }

    /// Adds one that hides the user's.
    #[must_use]
    pub fn forced(self, name: &'static str, value: impl ToString) -> Self {
        self.with(name, value.to_string(), true)
    }

    fn with(mut self, name: &'static str, value: String, hides_users: bool) -> Self {
        self.0.push(Variable {
            name,
            value,
            hides_users,
        });
        self
    }

    /// The entries to add, which are never freed.
    fn into_entries(self) -> Vec<Entry> {
        let is_unset = |name| env::var_os(name).is_none_or(|value| value.is_empty());
        let wanted = (self.0.into_iter()).filter(|ours| ours.hides_users || is_unset(ours.name));
        let entry = |ours: Variable| CString::new(format!("{}={}", ours.name, ours.value)).ok();
        wanted.filter_map(entry).map(CString::into_raw).collect()
    }
}

/// Runs `start` with `variables` in the environment. Afterwards the environment, the signal
/// handlers and this thread's CPU affinity are as they were, and any thread that the library
/// started takes no signals. Calls wait for each other, so they must not nest.
pub fn start_library<T>(variables: Variables, start: impl FnOnce() -> T) -> T {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
    let faults = [libc::SIGSEGV, libc::SIGBUS].map(|signal| (signal, action(signal)));
    // Both PSM libraries visit CPU 0 to time the clock.
    let cpus = sched_getaffinity(None);
    let started = with_variables(variables, || with_signals_blocked(start));
    if let Ok(cpus) = cpus {
        // It fails only if they have all been taken from the process meanwhile.
        let _ = sched_setaffinity(None, &cpus);
    }
    for (signal, before) in faults {
        take_back(signal, &before);
    }
    started
}

type Entry = *mut c_char;

/// Points `environ` at a longer list. `setenv` would free the list that another thread's `getenv`
/// is reading, whereas this frees nothing and changes no list that anyone can see.
fn with_variables<T>(variables: Variables, start: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        static mut environ: *mut Entry;
    }
    // SAFETY: it is aligned and lasts. Only `setenv` and its kin store to it, and calling those
    // while another thread uses the environment is unsound already.
    let list = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let lasting = |entries: Vec<Entry>| {
        [entries, vec![ptr::null_mut()]]
            .concat()
            .leak()
            .as_mut_ptr()
    };
    let added = variables.into_entries();
    if added.is_empty() {
        return start();
    }

    let before = list.load(Ordering::Acquire);
    // SAFETY: it is the environment.
    let users = unsafe { entries(before) };
    let is_hidden = |&entry: &Entry| added.iter().any(|&ours| name(ours) == name(entry));
    let (hidden, kept): (Vec<_>, Vec<_>) = users.into_iter().partition(is_hidden);
    let longer = lasting([&kept[..], &added].concat());
    list.store(longer, Ordering::Release);

    let started = start();

    // SAFETY: it is the environment.
    let mut now = unsafe { entries(list.load(Ordering::Acquire)) };
    now.retain(|entry| !is_hidden(entry));
    if list.load(Ordering::Acquire) == longer && now == kept {
        list.store(before, Ordering::Release);
    } else {
        // The library set a variable of its own, which may have freed the first list.
        list.store(lasting([now, hidden].concat()), Ordering::Release);
    }
    started
}

/// # Safety
/// `list` is null, or ends in a null.
unsafe fn entries(list: *const Entry) -> Vec<Entry> {
    // SAFETY: nothing is read beyond the null.
    let entry = |index| unsafe { list.as_ref().map(|_| *list.add(index)) };
    let is_entry = |entry: &Entry| !entry.is_null();
    (0..)
        .map_while(|index| entry(index).filter(is_entry))
        .collect()
}

fn name<'a>(entry: Entry) -> Option<&'a [u8]> {
    // SAFETY: every caller has it from the environment, whose strings the C library never frees.
    let entry = unsafe { CStr::from_ptr(entry) }.to_bytes();
    entry.split(|&byte| byte == b'=').next()
}

/// No variable keeps the PSM libraries' shm devices off the signals for faults. PSM2 leaves its
/// own handler, and PSM puts ours back without its flags. Any other change is another thread's.
fn take_back(signal: c_int, before: &libc::sigaction) {
    let now = action(signal);
    let was_taken = match now.sa_sigaction == before.sa_sigaction {
        true => now.sa_flags != before.sa_flags,
        false => is_in_psm(now.sa_sigaction),
    };
    if was_taken {
        // SAFETY: this is the action that the kernel reported for this signal.
        unsafe { libc::sigaction(signal, before, ptr::null_mut()) };
    }
}

fn action(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: all zeroes are a valid `sigaction`, and the call only fills it in.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

fn is_in_psm(function: usize) -> bool {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the call only looks the address up, and on success gives a lasting file name.
    unsafe {
        libc::dladdr(ptr::without_provenance(function), found.as_mut_ptr()) != 0
            && (CStr::from_ptr(found.assume_init().dli_fname).to_string_lossy()).contains("/libpsm")
    }
}
