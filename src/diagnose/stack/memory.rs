//! This process's own memory, read through the kernel so that a bad address is only an error.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::call::Site;
use crate::sys::proc::MemoryMapping;

/// `Memory` reads addresses, and says which file is mapped at one.
pub struct Memory {
    /// `None` in a process that has changed its user, which the kernel closes even to itself.
    file: Option<File>,
    mappings: Vec<MemoryMapping>,
}

impl Memory {
    pub fn open() -> Self {
        Self {
            file: File::open("/proc/self/mem").ok(),
            mappings: MemoryMapping::all().unwrap_or_default(),
        }
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.file.as_ref()?.read_exact_at(into, address).ok()
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_ne_bytes)
    }

    /// Takes in the libraries that have been loaded since, if the address lies in none yet known.
    /// Returns whether it had to.
    pub fn learn(&mut self, address: u64) -> bool {
        let is_new = self.code_at(address).is_none();
        if is_new {
            self.mappings = MemoryMapping::all().unwrap_or_default();
        }
        is_new
    }

    pub fn code_at(&self, address: u64) -> Option<&MemoryMapping> {
        let at = self
            .mappings
            .partition_point(|it| it.addresses.end <= address);
        let mapping = self.mappings.get(at)?;
        (mapping.is_executable && mapping.addresses.contains(&address)).then_some(mapping)
    }

    /// The address of the first byte of the file that `code` is part of.
    pub fn start_of(&self, code: &MemoryMapping) -> Option<u64> {
        let mut earlier = self.mappings.iter().rev();
        let first = earlier.find(|it| {
            it.addresses.start <= code.addresses.start && it.offset == 0 && it.name == code.name
        });
        first.map(|it| it.addresses.start)
    }

    /// Each file that has code, with the address of its first byte.
    pub fn files(&self) -> impl Iterator<Item = (u64, &str)> {
        let code = self
            .mappings
            .iter()
            .filter(|it| it.is_executable && it.name.starts_with('/'));
        code.filter_map(|it| Some((self.start_of(it)?, it.name.as_str())))
    }

    /// The kernel marks a file that has been replaced as deleted, so no stale line is ever shown.
    pub fn site(&self, address: u64) -> Option<Site> {
        let mapping = self.code_at(address).filter(|it| !it.name.is_empty());
        mapping.map(|mapping| Site {
            object: mapping.name.clone(),
            offset: mapping.offset + (address - mapping.addresses.start),
        })
    }
}
