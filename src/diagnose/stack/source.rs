//! Finds a call's files, lines and functions in the program's debug information.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use addr2line::Context;
use addr2line::gimli::{Dwarf, DwarfSections, EndianSlice, NativeEndian, SectionId};
use cpp_demangle::DemangleOptions;
use memmap2::Mmap;
use miniz_oxide::inflate::decompress_slice_iter_to_slice;
use object::{CompressedData, CompressionFormat, Object, ObjectSection};
use ruzstd::decoding::FrameDecoder;

use super::call::{Call, Frame, Site, file_name};
use super::elf::{self, Elf};

/// Enough to see past a wrapper or two.
const FRAMES_SHOWN: usize = 4;
/// A rank that prints unasked unpacks sections in the job's own memory.
const LARGEST_SECTION: usize = 512 << 20;
const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// The paths of what Python has installed, which is not the user's own code.
const PACKAGES: [&str; 4] = ["-packages/", "/lib/python3", "/lib64/python3", "<frozen "];

type Reader<'a> = EndianSlice<'a, NativeEndian>;

/// `Sources` names calls. It remembers what it has found, as most ranks are at the same few places.
#[derive(Default)]
pub struct Sources(HashMap<Site, Vec<Frame>>);

impl Sources {
    /// Reads each file once for all these calls, which is quicker than once for each.
    pub fn prepare<'a>(&mut self, calls: impl IntoIterator<Item = &'a Call>) {
        let mut wanted = BTreeMap::<&str, BTreeSet<u64>>::new();
        let sites = calls.into_iter().flat_map(own_callers);
        for site in sites.filter(|site| !self.0.contains_key(site)) {
            wanted.entry(&site.object).or_default().insert(site.offset);
        }
        for (object, offsets) in wanted {
            let mut found = look_up(object, &offsets).unwrap_or_default().into_iter();
            for offset in offsets {
                let frames = found.next().unwrap_or_default();
                let object = object.into();
                self.0.insert(Site { object, offset }, frames);
            }
        }
    }

    /// The few frames that best lead to the user's own code, innermost first.
    pub fn frames(&mut self, call: &Call) -> Vec<Frame> {
        self.prepare([call]);
        let mut frames = Vec::new();
        for site in own_callers(call) {
            match &self.0[site][..] {
                [] => frames.push(Frame {
                    file: format!("{}+{:#x}", site.object, site.offset),
                    ..Frame::default()
                }),
                found => frames.extend_from_slice(found),
            }
        }
        let is_main = |it: &Frame| matches!(it.function.as_deref(), Some("main" | "MAIN__"));
        frames.truncate(
            frames
                .iter()
                .position(is_main)
                .map_or(usize::MAX, |at| at + 1),
        );
        if !call.script.is_empty() {
            // An extension of the user's own comes before the script that called it.
            frames.retain(|it| it.line.is_some());
            frames.truncate(FRAMES_SHOWN / 2);
            let own = call.script.iter().filter(|it| !is_installed(&it.file));
            match own.clone().next() {
                Some(_) => frames.extend(own.cloned()),
                None => frames.extend_from_slice(&call.script),
            }
        } else if call.is_after_script {
            frames = vec![Frame {
                file: "at Python's exit".into(),
                ..Frame::default()
            }];
        } else if frames.iter().any(|it| it.line.is_some()) {
            frames.retain(|it| it.line.is_some());
        } else if frames.iter().any(|it| it.function.is_some()) {
            frames.retain(|it| it.function.is_some());
        } else {
            frames.truncate(1);
        }
        frames.truncate(FRAMES_SHOWN);
        frames
    }

    /// The first of those frames in short, such as `halo.c:88`.
    pub fn locate(&mut self, call: &Call) -> Option<String> {
        self.frames(call).first().map(Frame::place)
    }
}

fn is_installed(path: &str) -> bool {
    PACKAGES.iter().any(|part| path.contains(part))
}

/// Up to where the C library started the thread, and without Python's packages.
fn own_callers(call: &Call) -> impl Iterator<Item = &Site> {
    let is_libc = |site: &Site| file_name(&site.object).starts_with("libc.so");
    let callers = call.callers.iter().take_while(move |site| !is_libc(site));
    callers.filter(|site| call.script.is_empty() || !is_installed(&site.object))
}

/// The frames at each offset. There are several where functions were inlined.
fn look_up(object: &str, offsets: &BTreeSet<u64>) -> Option<Vec<Vec<Frame>>> {
    let bytes = elf::map(object)?;
    let file = Elf::parse(&*bytes).ok()?;
    let separate = separate_file(object, &file);
    let separate = separate.as_ref().and_then(|it| Elf::parse(&**it).ok());
    let debug = separate.as_ref().unwrap_or(&file);
    let shared = shared_file(debug);
    let shared = shared.as_ref().and_then(|it| Elf::parse(&**it).ok());
    let (sections, shared) = (sections(debug)?, shared.as_ref().and_then(sections));
    let mut dwarf = borrow(&sections);
    shared.iter().for_each(|it| dwarf.set_sup(borrow(it)));
    let context = Context::from_dwarf(dwarf).ok();
    let found = offsets.iter().map(|&offset| {
        let Some(address) = elf::address_of(&file, offset) else {
            return Vec::new();
        };
        let mut frames = (context.as_ref()).map_or_else(Vec::new, |it| lines(it, address));
        let symbols = debug.symbols().chain(file.dynamic_symbols());
        if let Some(symbol) = elf::names_at(symbols, address).next() {
            if frames.is_empty() {
                frames.push(Frame::default());
                frames[0].file = object.into();
            }
            if let Some(outermost) = frames.last_mut() {
                outermost.function.get_or_insert_with(|| demangle(symbol));
            }
        }
        frames
    });
    Some(found.collect())
}

fn lines(context: &Context<Reader<'_>>, address: u64) -> Vec<Frame> {
    let mut frames = Vec::new();
    let mut found = context.find_frames(address).skip_all_loads().ok();
    while let Some(frame) = found.as_mut().and_then(|it| it.next().ok()?) {
        let function = frame.function.as_ref().and_then(|it| it.raw_name().ok());
        let place = frame.location.and_then(|it| it.file.zip(it.line));
        frames.extend(place.map(|(file, line)| Frame {
            file: file.into(),
            line: Some(line),
            function: function.map(|name| demangle(&name)),
        }));
    }
    frames
}

/// A function's name as its source has it, without the types of its parameters.
fn demangle(symbol: &str) -> String {
    if let Some((module, name)) = symbol
        .strip_prefix("__")
        .and_then(|it| it.split_once("_MOD_"))
    {
        return format!("{module}::{name}");
    }
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    // A plain `f` would be read as the type `float`.
    let parsed = symbol
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(symbol).ok());
    let name = parsed
        .flatten()
        .and_then(|it| it.demangle_with_options(&options).ok());
    name.unwrap_or_else(|| symbol.into())
}

fn sections<'a>(file: &Elf<'a>) -> Option<DwarfSections<Cow<'a, [u8]>>> {
    let load = |id: SectionId| {
        // Where variables live is much of the whole, and not worth unpacking.
        let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
        let section = file.section_by_name(id.name()).filter(|_| is_needed);
        let bytes = section.and_then(|it| unpack(it.compressed_data().ok()?));
        Ok::<_, ()>(bytes.unwrap_or_default())
    };
    DwarfSections::load(load).ok()
}

fn unpack(section: CompressedData<'_>) -> Option<Cow<'_, [u8]>> {
    let len = Some(section.uncompressed_size as usize);
    let room = || {
        len.filter(|&it| it <= LARGEST_SECTION)
            .map(|it| vec![0; it])
    };
    match section.format {
        CompressionFormat::None => Some(section.data.into()),
        CompressionFormat::Zlib => {
            let (mut bytes, packed) = (room()?, std::iter::once(section.data));
            decompress_slice_iter_to_slice(&mut bytes, packed, true, true).ok()?;
            Some(bytes.into())
        }
        CompressionFormat::Zstandard => {
            let mut bytes = room()?;
            FrameDecoder::new()
                .decode_all(section.data, &mut bytes)
                .ok()?;
            Some(bytes.into())
        }
        _ => None,
    }
}

fn borrow<'a>(sections: &'a DwarfSections<Cow<'_, [u8]>>) -> Dwarf<Reader<'a>> {
    sections.borrow(|bytes| EndianSlice::new(bytes, NativeEndian))
}

/// The file that the debug information was moved to, in the places where gdb looks.
fn separate_file(object: &str, file: &Elf<'_>) -> Option<Mmap> {
    let by_id = file.build_id().ok().flatten().and_then(by_build_id);
    by_id.or_else(|| {
        let (name, checksum) = file.gnu_debuglink().ok()??;
        let (name, folder) = (str::from_utf8(name).ok()?, Path::new(object).parent()?);
        let mirror = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").ok()?);
        let folders = [folder.into(), folder.join(".debug"), mirror];
        let mut files = folders.iter().filter_map(|it| elf::map(it.join(name)));
        files.find(|bytes| crc32fast::hash(bytes) == checksum)
    })
}

/// The file in which a distribution keeps what several of its debug files have in common.
fn shared_file(debug: &Elf<'_>) -> Option<Mmap> {
    let (path, id) = debug.gnu_debugaltlink().ok()??;
    by_build_id(id).or_else(|| elf::map(str::from_utf8(path).ok()?))
}

fn by_build_id(id: &[u8]) -> Option<Mmap> {
    let digits = String::from_iter(id.iter().map(|byte| format!("{byte:02x}")));
    let (folder, name) = digits.split_at_checked(2)?;
    elf::map(format!("{DEBUG_FOLDER}/.build-id/{folder}/{name}.debug"))
}
