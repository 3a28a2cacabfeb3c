//! Sends the program's calls of some MPI functions through ours, by the tables in which the loader
//! keeps each file's imports.
//!
//! Files and windows do most of their work without any message, so no table of Open MPI's that the
//! plugin holds would see them. Like the walk of a stack, this takes no lock of the loader's.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::elf::{self, Elf};
use super::memory::Memory;

/// A `Detour` stands in for one MPI function.
pub struct Detour {
    /// Without `MPI_`.
    pub name: &'static str,
    pub wrapper: usize,
    /// The library's function, which is stored here before the wrapper can be called.
    pub real: &'static AtomicUsize,
}

/// `Imports` remembers the entries that it has changed, and puts them back when it is dropped.
pub struct Imports {
    detours: HashMap<&'static str, Detour>,
    /// Where the files start that have been dealt with.
    done: HashSet<u64>,
    /// Those that a profiling tool defines. Its own call of the `PMPI_` name is caught.
    wrapped: HashSet<&'static str>,
    changed: Vec<Entry>,
}

struct Entry {
    address: u64,
    name: &'static str,
    is_pmpi: bool,
    /// What the loader had put there.
    old: u64,
}

impl Imports {
    /// # Safety
    /// Each wrapper must take the arguments of its function, and last as long as the process.
    pub unsafe fn new(detours: impl IntoIterator<Item = Detour>) -> Self {
        Self {
            detours: detours.into_iter().map(|it| (it.name, it)).collect(),
            done: HashSet::new(),
            wrapped: HashSet::new(),
            changed: Vec::new(),
        }
    }

    /// Deals with the files that have been loaded since the last call.
    pub fn redirect(&mut self) {
        let (memory, mut found) = (Memory::open(), Vec::new());
        for (start, path) in memory.files() {
            if self.done.insert(start) {
                let entries = self.read(&memory, start, path).unwrap_or_default();
                found.extend(entries.into_iter().map(|entry| (start, entry)));
            }
        }
        for (start, entry) in found {
            let detour = &self.detours[entry.name];
            let real = detour.real.load(Ordering::Acquire) as u64;
            // Until its first call, an entry leads back into its own file.
            let is_lazy =
                memory.code_at(entry.old).and_then(|it| memory.start_of(it)) == Some(start);
            let is_direct = entry.is_pmpi || !self.wrapped.contains(entry.name);
            if real != 0 && (entry.old == real || is_lazy && is_direct) {
                write(entry.address, detour.wrapper as u64);
                self.changed.push(entry);
            } else if memory.code_at(entry.old).is_none() {
                // Another thread is still loading it.
                self.done.remove(&start);
            }
        }
    }

    /// Notes which of the functions a file defines, and returns its entries for those it imports.
    fn read(&mut self, memory: &Memory, start: u64, path: &str) -> Option<Vec<Entry>> {
        let bytes = elf::map(path)?;
        let file = Elf::parse(&*bytes).ok()?;
        let shift = start.wrapping_sub(elf::address_of(&file, 0)?);
        let named = |symbol: &str| {
            let is_pmpi = symbol.starts_with('P');
            let name = symbol[usize::from(is_pmpi)..].strip_prefix("MPI_")?;
            Some((self.detours.get(name)?, is_pmpi))
        };
        let (mut defined, mut is_library, mut has_imports) = (Vec::new(), false, false);
        for symbol in file.dynamic_symbols() {
            match symbol.name().ok().and_then(named) {
                Some(_) if symbol.is_undefined() => has_imports = true,
                Some((detour, true)) => {
                    let address = shift.wrapping_add(symbol.address());
                    detour.real.store(address as usize, Ordering::Release);
                    is_library = true;
                }
                Some((detour, false)) => defined.push(detour.name),
                None => {}
            }
        }
        self.wrapped
            .extend(defined.into_iter().filter(|_| !is_library));
        let symbols = file.dynamic_symbol_table().filter(|_| has_imports)?;
        let entries = file.dynamic_relocations()?.filter_map(|(at, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else {
                return None;
            };
            let symbol = symbols
                .symbol_by_index(index)
                .ok()
                .filter(|it| it.is_undefined())?;
            let ((detour, is_pmpi), address) =
                (named(symbol.name().ok()?)?, shift.wrapping_add(at));
            Some(Entry {
                address,
                name: detour.name,
                is_pmpi,
                old: memory.word(address)?,
            })
        });
        Some(entries.collect())
    }
}

impl Drop for Imports {
    fn drop(&mut self) {
        let memory = Memory::open();
        for entry in &self.changed {
            // Its library may have been unloaded.
            if memory.word(entry.address) == Some(self.detours[entry.name].wrapper as u64) {
                write(entry.address, entry.old);
            }
        }
    }
}

/// As a debugger does, so that a page which the loader has made read-only can stay so.
fn write(address: u64, value: u64) {
    let memory = File::options().write(true).open("/proc/self/mem");
    let _ = memory.and_then(|it| it.write_all_at(&value.to_ne_bytes(), address));
}
