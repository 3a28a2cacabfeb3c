//! Programs and libraries as files.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use object::{NativeEndian, Object, ObjectSegment, ObjectSymbol};

pub type Elf<'a> = object::read::elf::ElfFile64<'a, NativeEndian>;

pub fn map(path: impl AsRef<Path>) -> Option<Mmap> {
    let path = Some(path.as_ref()).filter(|path| path.is_file())?;
    // SAFETY: the file is a running program's or its debug information. Linkers and package
    // managers replace such a file, and do not write into it.
    unsafe { Mmap::map(&File::open(path).ok()?) }.ok()
}

/// The address by which symbols and debug information know an offset in the file.
pub fn address_of(elf: &Elf<'_>, offset: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let (start, len) = segment.file_range();
        let within = offset.checked_sub(start).filter(|&at| at < len)?;
        segment.address().checked_add(within)
    })
}

/// The names of those of the symbols that hold an address. A function may have several.
pub fn names_at<'a>(
    symbols: impl Iterator<Item = impl ObjectSymbol<'a>>,
    address: u64,
) -> impl Iterator<Item = &'a str> {
    let holders = symbols.filter(move |it| address.wrapping_sub(it.address()) < it.size());
    holders.filter_map(|symbol| symbol.name().ok())
}
