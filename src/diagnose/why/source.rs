//! Finds a call's file and line in the program's debug information.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use addr2line::gimli::{Dwarf, EndianSlice, RunTimeEndian, SectionId};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};

use super::state::{Call, Site};

/// Remembers what it has found, as most ranks are at the same few places.
#[derive(Default)]
pub struct Sources(HashMap<Site, Found>);

#[derive(Clone, Default)]
struct Found {
    line: Option<String>,
    function: Option<String>,
}

impl Sources {
    /// The innermost caller that has a line, such as `halo.c:88`. Failing that, a function's name.
    pub fn locate(&mut self, call: &Call) -> Option<String> {
        let mut find = |site: &Site| {
            let found = self.0.entry(site.clone());
            found
                .or_insert_with(|| look_up(site).unwrap_or_default())
                .clone()
        };
        call.callers
            .iter()
            .find_map(|site| find(site).line)
            .or_else(|| {
                let site = call.callers.first()?;
                let object = file_name(&site.object);
                Some(match find(site).function {
                    Some(function) => format!("{function} in {object}"),
                    None => format!("{object}+{:#x}", site.offset),
                })
            })
    }
}

fn look_up(site: &Site) -> Option<Found> {
    let path = Some(Path::new(&site.object)).filter(|path| path.is_file())?;
    // SAFETY: a running process has this file mapped, so whoever cuts it short kills that too.
    let bytes = unsafe { Mmap::map(&File::open(path).ok()?) }.ok()?;
    let file = object::File::parse(&*bytes).ok()?;
    let address = file.segments().find_map(|segment| {
        let (start, len) = segment.file_range();
        let within = site.offset.checked_sub(start).filter(|&at| at < len)?;
        segment.address().checked_add(within)
    })?;
    let mut symbols = file.symbols().chain(file.dynamic_symbols());
    let function = symbols.find(|symbol| address.wrapping_sub(symbol.address()) < symbol.size());
    Some(Found {
        line: line(&file, address),
        function: function.and_then(|symbol| Some(symbol.name().ok()?.into())),
    })
}

fn line(file: &object::File<'_>, address: u64) -> Option<String> {
    let section = |id: SectionId| {
        let bytes = file.section_by_name(id.name()).and_then(|section| {
            let is_plain =
                section.compressed_data().ok()?.format == object::CompressionFormat::None;
            section.data().ok().filter(|_| is_plain)
        });
        Ok::<_, ()>(EndianSlice::new(
            bytes.unwrap_or_default(),
            RunTimeEndian::default(),
        ))
    };
    let context = addr2line::Context::from_dwarf(Dwarf::load(section).ok()?).ok()?;
    let location = context.find_location(address).ok()??;
    Some(format!("{}:{}", file_name(location.file?), location.line?))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
