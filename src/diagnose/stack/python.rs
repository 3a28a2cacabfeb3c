//! Reads the calling thread's frames from CPython, without the interpreter's lock.
//!
//! They stand still, as the thread is here. The two functions that are called are those that
//! Python's own `faulthandler` calls from a signal handler.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use super::call::Frame;
use super::memory::Memory;

/// Enough to get past the frames of a package such as h5py.
const DEEPEST: usize = 12;
const LONGEST_CODE: u64 = 1 << 28;
const LONGEST_NAME: u64 = 4096;

static INTERPRETER: OnceLock<Option<Interpreter>> = OnceLock::new();

/// An `Interpreter` is the CPython in this process.
pub struct Interpreter {
    layout: &'static Layout,
    thread_state: unsafe extern "C" fn() -> *mut c_void,
    line_at: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    code_type: u64,
}

/// A `Layout` has the offsets of one release's fields, which later patches never move.
struct Layout {
    minors: &'static [u32],
    /// The pointers that lead from a thread's state to its innermost frame.
    to_frame: &'static [u64],
    previous: u64,
    code: u64,
    instruction: u64,
    counter: Counter,
    /// In a code object. The function's name follows.
    file: u64,
    /// The header of a string that is ASCII, and of one that is not.
    text: (u64, u64),
}

/// A `Counter` is the way in which a frame says where it is.
enum Counter {
    /// An `int`, in units of this many bytes.
    Index(i64),
    /// A pointer into the instructions, which start this far into the code object.
    Pointer(u64),
}

#[rustfmt::skip]
const LAYOUTS: [Layout; 6] = [
    Layout { minors: &[8, 9], to_frame: &[24], previous: 24, code: 32, instruction: 104, counter: Counter::Index(1), file: 104, text: (48, 72) },
    Layout { minors: &[10], to_frame: &[24], previous: 24, code: 32, instruction: 96, counter: Counter::Index(2), file: 104, text: (48, 72) },
    Layout { minors: &[11], to_frame: &[56, 8], previous: 48, code: 32, instruction: 56, counter: Counter::Pointer(184), file: 112, text: (48, 72) },
    Layout { minors: &[12], to_frame: &[56, 0], previous: 8, code: 0, instruction: 56, counter: Counter::Pointer(192), file: 112, text: (40, 56) },
    Layout { minors: &[13], to_frame: &[72], previous: 8, code: 0, instruction: 56, counter: Counter::Pointer(200), file: 112, text: (40, 56) },
    Layout { minors: &[14, 15], to_frame: &[72], previous: 8, code: 0, instruction: 56, counter: Counter::Pointer(208), file: 112, text: (40, 56) },
];

/// Looks for Python in this process. That takes the loader's lock, so call it at start-up.
pub fn find_interpreter() {
    INTERPRETER.get_or_init(|| {
        let process = libloading::os::unix::Library::this();
        // SAFETY: these are the types that CPython gives them, and its version is a C string.
        unsafe {
            let version = process.get::<unsafe extern "C" fn() -> *const c_char>(b"Py_GetVersion");
            let version = CStr::from_ptr(version.ok()?()).to_str().ok()?;
            let minor = version.strip_prefix("3.")?.split('.').next()?;
            let minor = minor.parse().ok()?;
            Some(Interpreter {
                layout: LAYOUTS.iter().find(|it| it.minors.contains(&minor))?,
                thread_state: *process.get(b"PyGILState_GetThisThreadState").ok()?,
                line_at: *process.get(b"PyCode_Addr2Line").ok()?,
                code_type: process.get::<*const u8>(b"PyCode_Type").ok()?.addr() as u64,
            })
        }
    });
}

impl Interpreter {
    pub fn get() -> Option<&'static Self> {
        INTERPRETER.get()?.as_ref()
    }

    /// An address in the interpreter's own code.
    pub fn address(&self) -> u64 {
        self.line_at as usize as u64
    }

    /// Appends two words for each of this thread's frames: its code object, and an offset in that.
    /// `read` is given only the addresses of fields, if the layout is this interpreter's.
    #[inline]
    pub fn walk(&self, read: impl Fn(u64) -> Option<u64>, into: &mut Vec<u64>) -> Option<()> {
        let layout = self.layout;
        // SAFETY: it reads a thread-local variable, and gives null once Python has ended.
        let state = unsafe { (self.thread_state)() }.expose_provenance() as u64;
        let field = |of: u64, at: &u64| read(Some(of).filter(|&it| it != 0)?.checked_add(*at)?);
        let mut frame = layout.to_frame.iter().try_fold(state, field)?;
        for _ in 0..DEEPEST {
            // The low bits may say how the reference is counted.
            let code = field(frame, &layout.code)? & !7;
            let counter = field(frame, &layout.instruction)?;
            let offset = match layout.counter {
                Counter::Index(unit) => (i64::from(counter as i32) * unit) as u64,
                Counter::Pointer(start) => counter.wrapping_sub(code).wrapping_sub(start),
            };
            // A frame that C has entered by is not filled in, and would make each walk look new.
            if offset < LONGEST_CODE {
                into.extend([code, offset]);
            }
            frame = field(frame, &layout.previous)?;
        }
        Some(())
    }

    /// Names one of the frames that `walk` has just found on this thread.
    pub fn frame(&self, memory: &Memory, code: u64, offset: u64) -> Option<Frame> {
        // Calls from C leave frames with no code. A build without the GIL fails here too.
        (memory.word(code.checked_add(8)?)? == self.code_type).then_some(())?;
        let text = |at: u64| self.text(memory, memory.word(code + at)?);
        let file = text(self.layout.file).filter(|file| file != "<shim>")?;
        let (offset, function) = (c_int::try_from(offset).ok()?, text(self.layout.file + 8));
        let code = std::ptr::with_exposed_provenance_mut(code as usize);
        // SAFETY: it is a code object that this thread's frame keeps alive, and is only read.
        let line = u32::try_from(unsafe { (self.line_at)(code, offset) }).ok();
        Some(Frame {
            file,
            line,
            function,
        })
    }

    fn text(&self, memory: &Memory, string: u64) -> Option<String> {
        let len = memory.word(string.checked_add(16)?)?.min(LONGEST_NAME) as usize;
        let [state] = memory.array(string + 32)?;
        let (width, is_ascii) = (usize::from(state >> 2 & 7), state & 0x40 != 0);
        let (short, long) = self.layout.text;
        let mut bytes = vec![0; len * Some(width).filter(|it| [1, 2, 4].contains(it))?];
        memory.read(string + if is_ascii { short } else { long }, &mut bytes)?;
        let characters = bytes.chunks(width).map(|unit| {
            let number = (unit.iter().rev()).fold(0, |sum, &byte| sum << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        Some(characters.collect())
    }
}
