//! Reads a datatype's signature and its blocks from Open MPI's description of it.
//!
//! It is the description as built that is read. The optimised one has lost the elements' types.

use std::collections::HashMap;
use std::ffi::c_char;
use std::ops::Range;
use std::slice;

use crate::diagnose::check::{Amount, Catalog, Class, Datatype, Element, Id, Signature};
use crate::openmpi::abi::ffi::{self, dt_elem_desc, ompi_datatype_t};
use crate::openmpi::abi::{abi, symbols};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::framework;

/// Data of more blocks is not compared with any other.
const MOST_BLOCKS: usize = 1 << 20;
/// A program may make new datatypes for ever.
const MOST_LAYOUTS: usize = 1 << 16;

/// `Datatypes` remembers those that it has read, by a hash of their layout.
///
/// A freed datatype's address soon names another. So the hash is kept in the datatype itself, in a
/// word that Open MPI zeroes and leaves to the PML.
#[derive(Default)]
pub struct Datatypes(HashMap<Id, Id>);

#[derive(Hash)]
enum Node {
    Blocks(Blocks),
    Loop {
        turns: usize,
        step: isize,
        body: Vec<Node>,
    },
}

#[derive(Hash)]
struct Blocks {
    element: Element,
    offset: isize,
    len: usize,
    count: usize,
    step: isize,
}

impl Datatypes {
    /// Returns the id of its layout too. The plugin's lock must be held.
    pub fn amount(&mut self, data: Data, catalog: &mut Catalog) -> (Amount, Id) {
        let raw = data.datatype().cast::<ompi_datatype_t>();
        // SAFETY: the data's datatype is alive, and only the holder of the lock uses this word.
        let word = unsafe { &mut (*raw).pml_data };
        if !self.0.contains_key(&Id(*word)) {
            if self.0.len() == MOST_LAYOUTS {
                self.0.clear();
            }
            let nodes = nodes(data);
            let datatype = catalog.add_datatype(describe(data, &nodes));
            *word = Id::of((datatype, nodes, extent(data))).0;
            self.0.insert(Id(*word), datatype);
        }
        let amount = Amount {
            datatype: self.0[&Id(*word)],
            count: data.count() as u64,
            len: data.len() as u64,
        };
        (amount, Id(*word))
    }
}

fn describe(data: Data, nodes: &[Node]) -> Datatype {
    let raw = data.datatype().cast::<ompi_datatype_t>();
    // SAFETY: it is alive. From 6.0 on the name's place holds its address. Either is terminated.
    let (name, is_predefined, size) = unsafe {
        let place = (&raw const (*raw).name).cast::<c_char>();
        let name = match abi().series[0] {
            ..6 => place,
            _ => *place.cast(),
        };
        // Only a derived one has the arguments that it was made from. The flag's bit differs by series.
        let (is_predefined, size) = ((*raw).args.is_null(), (*raw).super_.size);
        (framework::text(name), is_predefined, size as u64)
    };
    let mut signature = signature(nodes);
    if signature.size() != size {
        signature = Signature::default();
        signature.push(Element::BYTE, size);
    }
    Datatype {
        name: name.into(),
        is_predefined,
        signature,
    }
}

fn signature(nodes: &[Node]) -> Signature {
    let mut whole = Signature::default();
    for node in nodes {
        match node {
            Node::Blocks(it) => {
                let count = it.len * it.count / usize::from(it.element.size);
                whole.push(it.element, count as u64);
            }
            Node::Loop { turns, body, .. } => whole.repeat(signature(body), *turns as u64),
        }
    }
    whole
}

fn extent(data: Data) -> isize {
    // SAFETY: the data's datatype is alive.
    unsafe { (*data.datatype()).ub - (*data.datatype()).lb }
}

/// From the lowest address of some data that is not empty to just past its highest.
pub fn bounds(data: Data) -> Range<usize> {
    // SAFETY: the data's datatype is alive.
    let (low, high) = unsafe { ((*data.datatype()).true_lb, (*data.datatype()).true_ub) };
    let last = extent(data).wrapping_mul(data.count() as isize - 1);
    let at = |offset: isize, shift| data.base().wrapping_add_signed(offset.wrapping_add(shift));
    at(low, last.min(0))..at(high, last.max(0))
}

/// The addresses that it covers. `None` if they are too many.
pub fn blocks(data: Data) -> Option<Vec<Range<usize>>> {
    let (turns, step, body) = (data.count(), extent(data), nodes(data));
    let (whole, mut blocks) = ([Node::Loop { turns, step, body }], Vec::new());
    let mut steps_left = 4 * MOST_BLOCKS;
    spread(&whole, data.base(), &mut blocks, &mut steps_left).map(|()| blocks)
}

fn spread(
    nodes: &[Node],
    origin: usize,
    into: &mut Vec<Range<usize>>,
    steps_left: &mut usize,
) -> Option<()> {
    let at = |index: usize, step: isize| origin.wrapping_add_signed(index as isize * step);
    for node in nodes {
        match node {
            Node::Blocks(blocks) => {
                *steps_left = steps_left.checked_sub(blocks.count)?;
                for index in 0..blocks.count {
                    let start = at(index, blocks.step).wrapping_add_signed(blocks.offset);
                    let (end, is_full) =
                        (start.wrapping_add(blocks.len), into.len() == MOST_BLOCKS);
                    match into.last_mut() {
                        Some(last) if last.end == start => last.end = end,
                        _ if is_full => return None,
                        _ => into.push(start..end),
                    }
                }
            }
            Node::Loop { turns, step, body } => {
                (0..*turns).try_for_each(|turn| spread(body, at(turn, *step), into, steps_left))?
            }
        }
    }
    Some(())
}

fn nodes(data: Data) -> Vec<Node> {
    // SAFETY: the data's datatype is alive, and has a description of this length.
    let entries = unsafe {
        match (*data.datatype()).desc {
            description if description.used == 0 => &[],
            description => slice::from_raw_parts(description.desc, description.used),
        }
    };
    parse(&mut entries.iter())
}

/// Up to the end of the loop that the entries are in.
fn parse(entries: &mut slice::Iter<'_, dt_elem_desc>) -> Vec<Node> {
    let mut nodes = Vec::new();
    while let Some(entry) = entries.next() {
        // SAFETY: every member of the union is plain numbers, and begins with the same `common`.
        // Open MPI has a datatype for each basic type, with a terminated name.
        nodes.push(unsafe {
            match u32::from(entry.elem.common.type_) {
                ffi::OPAL_DATATYPE_END_LOOP => break,
                ffi::OPAL_DATATYPE_LOOP => Node::Loop {
                    turns: entry.loop_.loops as usize,
                    step: entry.loop_.extent,
                    body: parse(entries),
                },
                basic => {
                    let basic = *symbols().opal_datatype_basicDatatypes.add(basic as usize);
                    let name = framework::text((&raw const (*basic).name).cast());
                    Node::Blocks(Blocks {
                        element: element(&name, (*basic).size),
                        offset: entry.elem.disp,
                        len: entry.elem.blocklen * (*basic).size,
                        count: entry.elem.count as usize,
                        step: entry.elem.extent,
                    })
                }
            }
        });
    }
    nodes
}

/// By the basic type's name, as their numbers differ between series. A complex number is two reals,
/// and `MPI_BYTE` is made of the same type as `MPI_UNSIGNED_CHAR`.
fn element(name: &str, size: usize) -> Element {
    let name = name.trim_start_matches("OPAL_");
    let (class, size) = match name.trim_end_matches(|it: char| it.is_ascii_digit()) {
        _ if size == 0 || name == "UINT1" => return Element::BYTE,
        "INT" | "LONG" => (Class::Signed, size),
        "UINT" | "UNSIGNED_LONG" => (Class::Unsigned, size),
        "FLOAT" => (Class::Real, size),
        "BOOL" => (Class::Boolean, size),
        "WCHAR" => (Class::WideCharacter, size),
        name if name.ends_with("COMPLEX") => (Class::Real, size / 2),
        _ => return Element::BYTE,
    };
    let size = size as u8;
    Element { class, size }
}
