//! Holds the walker to a list of every byte's place, for seeded random descriptions.

use fastrand::Rng;

use super::Cursor;
use crate::openmpi::abi::ffi::{self, dt_elem_desc};
use crate::openmpi::fake;
use crate::openmpi::objects::buffer::Data;

/// Appends some entries, and returns the places of their bytes. No two of those are alike, and
/// all lie from `*end` up to its new value.
fn describe(
    rng: &mut Rng,
    depth: u32,
    entries: &mut Vec<dt_elem_desc>,
    end: &mut isize,
) -> Vec<isize> {
    let mut places = Vec::new();
    for _ in 0..rng.usize(1..if depth == 0 { 16 } else { 4 }) {
        *end += rng.isize(0..5);
        let (start, count) = (*end, rng.u32(1..6));
        let (at, is_loop) = (entries.len(), depth > 0 && rng.bool());
        entries.push(fake::blocks(0, 0, 0, 0));
        let len = *rng.choice(&[1, 2, 3, 4, 8, 16, 24, 70]).unwrap();
        let body = match is_loop {
            true => describe(rng, depth - 1, entries, end),
            false => Vec::from_iter(start..start + len),
        };
        let mut step = body.iter().max().unwrap() + 1 - start + rng.isize(0..3);
        *end = start + step * count as isize;
        let mut shift = 0;
        if is_loop {
            let common = |type_| ffi::ddt_elem_id_description {
                flags: 0,
                type_: type_ as u16,
            };
            let (loops, extent, items) = (count, step, (entries.len() - at) as u32);
            let common = [ffi::OPAL_DATATYPE_LOOP, ffi::OPAL_DATATYPE_END_LOOP].map(common);
            entries[at].loop_ = ffi::ddt_loop_desc {
                common: common[0],
                items,
                loops,
                unused: 0,
                extent,
            };
            let mut last = fake::blocks(0, 0, 0, 0);
            last.elem.common = common[1];
            entries.push(last);
        } else {
            if rng.bool() {
                (shift, step) = (step * (count as isize - 1), -step);
            }
            entries[at] = fake::blocks(start + shift, len as usize, count, step);
        }
        let turn = |turn| body.iter().map(move |place| place + shift + turn * step);
        places.extend((0..count as isize).flat_map(turn));
    }
    places
}

/// The same for an indexed type, whose entries are mostly one or two blocks of one length.
fn describe_list(rng: &mut Rng, entries: &mut Vec<dt_elem_desc>, end: &mut isize) -> Vec<isize> {
    let (mut places, usual) = (Vec::new(), *rng.choice(&[4, 8, 12, 16, 24]).unwrap());
    for _ in 0..rng.usize(13..200) {
        let (len, count) = match rng.u8(..30) {
            0 => (rng.isize(1..30), rng.isize(1..5)),
            _ => (usual, rng.isize(1..3)),
        };
        let (start, step) = (*end + rng.isize(0..9), len + rng.isize(0..9));
        *end = start + step * count;
        let (start, step) = if rng.bool() {
            (start, step)
        } else {
            (*end - step, -step)
        };
        entries.push(fake::blocks(start, len as usize, count as u32, step));
        places.extend((0..count).flat_map(|it| start + it * step..start + it * step + len));
    }
    places
}

/// Calls `copy` with the bounds of each fragment, in order.
fn in_fragments(rng: &mut Rng, len: usize, mut copy: impl FnMut(usize, usize)) {
    let (mut at, longest) = (0, *rng.choice(&[3, 64, 1000, usize::MAX]).unwrap());
    while at < len {
        let end = at + rng.usize(1..=longest.min(len - at));
        copy(std::mem::replace(&mut at, end), end);
    }
}

#[test]
fn any_description_packs_and_unpacks_in_any_fragments() {
    fake::load();
    for seed in 0..400 {
        let (mut rng, mut entries, mut extent) = (Rng::with_seed(seed), Vec::new(), 0);
        let (depth, count) = (rng.u32(0..3), rng.isize(1..5));
        let once = match seed % 4 {
            0 => describe_list(&mut rng, &mut entries, &mut extent),
            _ => describe(&mut rng, depth, &mut entries, &mut extent),
        };
        let datatype = fake::datatype(entries, once.len(), extent);
        let instance = |index| {
            once.iter()
                .map(move |place| (place + index * extent) as usize)
        };
        let places = Vec::from_iter((0..count).flat_map(instance));
        let mut memory = Vec::from_iter((0..count * extent).map(|_| rng.u8(..)));
        let (mut expected, start) = (memory.clone(), memory.as_mut_ptr());
        // SAFETY: the memory has every place, and is not otherwise used while the cursor is.
        let mut cursor = Cursor::new(unsafe { Data::new(start.cast(), count as usize, datatype) });

        let mut packed = vec![0; places.len()];
        in_fragments(&mut rng, places.len(), |at, end| {
            cursor.pack(at, &mut packed[at..end])
        });
        assert!(
            places.iter().map(|&it| &expected[it]).eq(&packed),
            "seed {seed}"
        );

        rng.fill(&mut packed);
        in_fragments(&mut rng, places.len(), |at, end| {
            cursor.unpack(at, &packed[at..end])
        });
        (places.iter().zip(packed)).for_each(|(&place, byte)| expected[place] = byte);
        assert!(memory == expected, "seed {seed}");
    }
}
