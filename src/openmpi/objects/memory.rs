//! Where a user's buffer lies, and so how it may be copied.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, ptr};

use crate::openmpi::abi::{Devices, abi, symbols};
use crate::sys::copy::blocks::{Run, copy_run};

/// A kind of memory decides who may copy a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// Any thread, peer or adapter may copy it.
    Host,
    /// A memory checker watches this process, and sees only what `memcpy` copies in it.
    Checked,
    /// Only the driver may copy it, and only inside the program's own MPI calls.
    Device,
}

struct Specials {
    devices: Option<Box<dyn Devices>>,
    is_checked: bool,
}

static SPECIALS: OnceLock<Specials> = OnceLock::new();
static HAS_SPECIALS: AtomicBool = AtomicBool::new(false);

/// Looks for a GPU and for a memory checker. Call it as the MTL starts.
pub fn survey() {
    let specials = SPECIALS.get_or_init(|| Specials {
        devices: (abi().devices)(),
        is_checked: is_checked(),
    });
    let has_any = specials.devices.is_some() || specials.is_checked;
    HAS_SPECIALS.store(has_any, Ordering::Relaxed);
}

fn is_checked() -> bool {
    let sanitizers = [c"__asan_init", c"__hwasan_init", c"__msan_init"];
    let has_sanitizer = sanitizers
        .map(symbols::address::<u8>)
        .iter()
        .any(Option::is_some);
    has_sanitizer || env::var("LD_PRELOAD").is_ok_and(|list| list.contains("vgpreload_memcheck"))
}

impl Memory {
    /// Ask about the data's lowest address, as its base may be `MPI_BOTTOM`.
    #[inline(always)]
    pub fn at(address: *const u8) -> Self {
        match HAS_SPECIALS.load(Ordering::Relaxed) {
            true => Self::ask(address),
            false => Self::Host,
        }
    }

    #[inline(never)]
    fn ask(address: *const u8) -> Self {
        match SPECIALS.get() {
            Some(Specials {
                devices: Some(devices),
                ..
            }) if devices.own(address) => Self::Device,
            Some(Specials {
                is_checked: true, ..
            }) => Self::Checked,
            _ => Self::Host,
        }
    }

    /// Copies a run in this memory to `packed` on the host if `IS_PACKING`, and otherwise from there.
    ///
    /// # Safety
    /// Both sides must be valid for that, and not overlap each other.
    #[inline(always)]
    pub unsafe fn copy<const IS_PACKING: bool>(self, run: Run, packed: *mut u8) {
        // SAFETY: the conditions are the same.
        unsafe {
            match self {
                Self::Host => copy_run::<IS_PACKING>(run, packed),
                _ => self.copy_by_calls(run, packed, IS_PACKING),
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_by_calls(self, run: Run, packed: *mut u8, is_packing: bool) {
        let devices = SPECIALS
            .get()
            .and_then(|specials| specials.devices.as_ref());
        let (len, count) = match run.step == run.len as isize {
            true => (run.len * run.count, 1),
            false => (run.len, run.count),
        };
        for index in 0..count {
            let user = run.first.wrapping_add_signed(index as isize * run.step);
            let sides = (
                ptr::with_exposed_provenance_mut(user),
                packed.wrapping_add(index * len),
            );
            let (from, into) = if is_packing {
                sides
            } else {
                (sides.1, sides.0)
            };
            // SAFETY: each side has this block, and they do not overlap.
            unsafe {
                match devices.filter(|_| self == Self::Device) {
                    Some(devices) => assert!(
                        devices.copy(into, from, len),
                        "Open MPI could not copy a device's memory"
                    ),
                    None => ptr::copy_nonoverlapping(from, into, len),
                }
            }
        }
    }
}
