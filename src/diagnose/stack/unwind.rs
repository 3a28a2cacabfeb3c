//! Steps from a frame to its caller's, by the unwind tables of the loaded files.
//!
//! The system's unwinder trusts every address, so it crashes at the top of a coroutine's stack and
//! on code whose tables are wrong. This one stops there.

use addr2line::gimli::{
    self, BaseAddresses, CfaRule, EhFrame, NativeEndian, Operation, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow,
};
use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

use super::memory::Memory;

/// DWARF's numbers for the stack pointer and the frame pointer.
const POINTERS: (Register, Register) = match cfg!(target_arch = "aarch64") {
    true => (gimli::AArch64::SP, gimli::AArch64::X29),
    false => (gimli::X86_64::RSP, gimli::X86_64::RBP),
};
/// AArch64 may sign a return address in the bits above these.
const ADDRESS_BITS: u64 = u64::MAX >> if cfg!(target_arch = "aarch64") { 16 } else { 0 };
/// The one form of index that linkers write: a count, and sorted pairs of 32-bit offsets.
const INDEX_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const LONGEST_ENTRY: u32 = 1 << 20;

/// `Registers` are as much of a frame as it takes to find its caller.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// Within the instruction that is under way, which is a call in all but the innermost frame.
    pub pc: u64,
    pub sp: u64,
    /// The kernel does not tell another thread's.
    pub fp: Option<u64>,
}

/// A `Rule` says where the frames at one instruction keep their caller's registers.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// Where the caller's stack pointer is.
    base: Base,
    offset: i64,
    /// From the caller's stack pointer. A thread's first function has none.
    return_address: Option<i64>,
    fp: SavedFp,
}

#[derive(Clone, Copy, Debug)]
enum Base {
    Sp,
    Fp,
    /// A function that aligns its stack stores the old pointer.
    StoredNearFp,
}

#[derive(Clone, Copy, Debug)]
enum SavedFp {
    Unchanged,
    FromCallersSp(i64),
    FromFp(i64),
}

/// `SmallStorage` has room for the registers that a function saves. gimli's default would take more
/// stack than a coroutine may have.
struct SmallStorage;

impl UnwindContextStorage<usize> for SmallStorage {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = Box<[UnwindTableRow<usize, Self>; 4]>;
}

impl Registers {
    /// Those of the function that this is inlined in.
    #[inline(always)]
    pub fn here() -> Self {
        let (pc, sp, fp): (u64, u64, u64);
        // SAFETY: it only copies registers. The outputs are named, so that none is an input.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") pc, out("rcx") sp, out("rdx") fp);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("adr x0, .", "mov x1, sp", "mov x2, x29",
                out("x0") pc, out("x1") sp, out("x2") fp, out("x30") _);
        }
        let (pc, fp) = (pc.wrapping_sub(1), Some(fp));
        Self { pc, sp, fp }
    }

    /// Those of the caller that a return address leads to.
    #[inline(always)]
    pub fn returning_to(address: u64, sp: u64, fp: Option<u64>) -> Self {
        // A return address may already belong to the next line, or the next function.
        let pc = (address & ADDRESS_BITS).wrapping_sub(1);
        Self { pc, sp, fp }
    }
}

impl Rule {
    /// `None` for an address that is not code with tables.
    pub fn find(memory: &Memory, pc: u64) -> Option<Self> {
        // The tables are copied, as their library could be unloaded meanwhile.
        let address = entry_for(memory, pc)?;
        let mut entry = copy_entry(memory, address)?;
        let distance = u32::from_ne_bytes(entry.get(4..8)?.try_into().ok()?);
        let mut bytes = copy_entry(memory, (address + 4).checked_sub(distance.into())?)?;
        // Here the entry directly follows the common part that it points back to.
        let start = bytes.len();
        entry[4..8].copy_from_slice(&(start as u32 + 4).to_ne_bytes());
        bytes.extend(entry);

        let bases = BaseAddresses::default().set_eh_frame(address.checked_sub(start as u64)?);
        let section = EhFrame::new(&bytes, NativeEndian);
        let entry = section.fde_from_offset(&bases, start.into(), EhFrame::cie_from_offset);
        let (entry, mut context) = (entry.ok()?, UnwindContext::<_, SmallStorage>::new_in());
        let row = entry.unwind_info_for_address(&section, &bases, &mut context, pc);
        let (row, (sp, fp)) = (row.ok()?, POINTERS);
        let from_fp = |expression: UnwindExpression<usize>, is_stored: bool| {
            let expression = expression.get(&section).ok()?;
            let mut operations = expression.operations(entry.cie().encoding());
            let mut next = || operations.next().ok().flatten();
            let Operation::RegisterOffset {
                register, offset, ..
            } = next()?
            else {
                return None;
            };
            let is_read = !is_stored || matches!(next(), Some(Operation::Deref { .. }));
            (register == fp && is_read && next().is_none()).then_some(offset)
        };
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } if register == sp => (Base::Sp, offset),
            CfaRule::RegisterAndOffset { register, offset } if register == fp => (Base::Fp, offset),
            CfaRule::Expression(it) => (Base::StoredNearFp, from_fp(it, true)?),
            CfaRule::RegisterAndOffset { .. } => return None,
        };
        Some(Self {
            base,
            offset,
            return_address: match row.register(entry.cie().return_address_register())? {
                RegisterRule::Offset(offset) => Some(offset),
                RegisterRule::Undefined => None,
                _ => return None,
            },
            fp: match row.register(fp) {
                Some(RegisterRule::Offset(offset)) => SavedFp::FromCallersSp(offset),
                Some(RegisterRule::Expression(it)) => SavedFp::FromFp(from_fp(it, false)?),
                _ => SavedFp::Unchanged,
            },
        })
    }

    /// Whether this is where a thread began.
    pub fn is_outermost(&self) -> bool {
        self.return_address.is_none()
    }

    /// The last thing that it reads is the return address.
    #[inline(always)]
    pub fn caller(&self, frame: Registers, read: impl Fn(u64) -> Option<u64>) -> Option<Registers> {
        let sp = match self.base {
            Base::Sp => frame.sp.wrapping_add_signed(self.offset),
            Base::Fp => frame.fp?.wrapping_add_signed(self.offset),
            Base::StoredNearFp => read(frame.fp?.wrapping_add_signed(self.offset))?,
        };
        let fp = match self.fp {
            SavedFp::Unchanged => frame.fp,
            SavedFp::FromCallersSp(offset) => read(sp.wrapping_add_signed(offset)),
            SavedFp::FromFp(offset) => read(frame.fp?.wrapping_add_signed(offset)),
        };
        let address = read(sp.wrapping_add_signed(self.return_address?))?;
        (sp > frame.sp).then(|| Registers::returning_to(address, sp, fp))
    }
}

/// The address of the last entry that starts at or before `pc`, by its file's index.
fn entry_for(memory: &Memory, pc: u64) -> Option<u64> {
    let index = index_of(memory, memory.start_of(memory.code_at(pc)?)?)?;
    let number = |at: u64| memory.array(index.checked_add(at)?).map(i32::from_ne_bytes);
    let address = |at: u64| index.checked_add_signed(number(at)?.into());
    (memory.array(index)? == INDEX_FORMAT).then_some(())?;
    let (mut low, mut high) = (0, u64::try_from(number(8)?).ok()?);
    while high - low > 1 {
        let middle = low.midpoint(high);
        match address(12 + 8 * middle)? <= pc {
            true => low = middle,
            false => high = middle,
        }
    }
    address(16 + 8 * low)
}

/// The address of `.eh_frame_hdr` in the file that is loaded at `start`.
fn index_of(memory: &Memory, start: u64) -> Option<u64> {
    let (mut words, endian) = (vec![0_u64; 512], object::NativeEndian);
    let page = object::pod::bytes_of_slice_mut(&mut words);
    memory.read(start, page)?;
    let header = FileHeader64::parse(&*page).ok()?;
    let segments = header.program_headers(endian, &*page).ok()?;
    let first = |kind| segments.iter().find(|it| it.p_type(endian) == kind);
    let (loaded, index) = (first(PT_LOAD)?, first(PT_GNU_EH_FRAME)?);
    let linked_start = loaded
        .p_vaddr(endian)
        .checked_sub(loaded.p_offset(endian))?;
    start.checked_add(index.p_vaddr(endian).checked_sub(linked_start)?)
}

fn copy_entry(memory: &Memory, address: u64) -> Option<Vec<u8>> {
    let len =
        Some(u32::from_ne_bytes(memory.array(address)?)).filter(|&len| len < LONGEST_ENTRY)?;
    let mut bytes = vec![0; 4 + len as usize];
    memory.read(address, &mut bytes).map(|()| bytes)
}
