//! Random datatypes, checked against where their bytes should lie.

use std::ffi::c_void;

use fastrand::Rng;
use mpi::datatype::{UncommittedDatatypeRef, UncommittedUserDatatype as Datatype};
use mpi::traits::{AsRaw, Equivalence, FromRaw};
use mpi::{Address, Count, Rank, ffi};

use crate::session::{argument, neighbours, rank, world};

cases![random_datatypes];

/// Each goes to plain bytes and back, in whole and in part.
fn random_datatypes() {
    let mut random = Rng::with_seed(argument("seed", 1));
    for round in 0..argument("rounds", 600) {
        let peers = [neighbours(), (rank(), rank())][round % 2];
        let room = 400_000 >> random.usize(..8);
        let (shape, bytes) = Shape::draw(&mut random, 5, room);
        let count = draw_count(&mut random, room / bytes);
        let extent = shape.span() + draw_gap(&mut random);
        let datatype = resized(&shape.datatype(), extent).commit();
        let mut places = Vec::new();
        (0..count).for_each(|index| shape.list_places(index * extent, &mut places));

        let mut spread = vec![0_u8; count * extent];
        random.fill(&mut spread);
        let mut packed: Vec<u8> = places.iter().map(|&place| spread[place]).collect();
        let mut plain = vec![0; packed.len()];
        let byte = u8::equivalent_datatype().as_raw();
        let sent = (&mut spread[..], count, datatype.as_raw());
        exchange(peers, sent, (&mut plain, packed.len(), byte));
        assert!(plain == packed, "{count} of {shape:?}");

        let len = [packed.len(), random.usize(..=packed.len())][random.usize(..2)];
        let (mut room, mut expected) = (vec![0; spread.len()], vec![0; spread.len()]);
        for &place in &places[..len] {
            expected[place] = spread[place];
        }
        exchange(
            peers,
            (&mut packed, len, byte),
            (&mut room, count, datatype.as_raw()),
        );
        assert!(room == expected, "{len} bytes into {count} of {shape:?}");
    }
}

type Side<'a> = (&'a mut [u8], usize, ffi::MPI_Datatype);

fn exchange((to, from): (Rank, Rank), sent: Side<'_>, room: Side<'_>) {
    let [sent, room] = [sent, room].map(|(memory, count, datatype)| {
        (
            memory.as_mut_ptr().cast::<c_void>(),
            count as Count,
            datatype,
        )
    });
    // SAFETY: each count and type stays within its memory.
    let error = unsafe {
        let (comm, status) = (world().as_raw(), ffi::RSMPI_STATUS_IGNORE);
        ffi::MPI_Sendrecv(
            sent.0, sent.1, sent.2, to, 0, room.0, room.1, room.2, from, 0, comm, status,
        )
    };
    assert_eq!(error, 0);
}

/// All distances are in bytes, and need be no multiple of an element's size.
#[derive(Debug)]
enum Shape {
    Elements {
        size: usize,
        count: usize,
    },
    Vector {
        count: usize,
        step: usize,
        is_falling: bool,
        inner: Box<Shape>,
    },
    Structure(Vec<(usize, Shape)>),
}

impl Shape {
    /// With the number of its bytes, which is at most `room`.
    fn draw(random: &mut Rng, depth: usize, room: usize) -> (Self, usize) {
        match random.u8(..5) {
            1..=3 if depth > 0 => {
                let inner_room = (room >> random.usize(..12)).max(1);
                let (inner, bytes) = Self::draw(random, depth - 1, inner_room);
                let count = draw_count(random, room / bytes);
                let step = inner.span() + draw_gap(random);
                let vector = Self::Vector {
                    count,
                    step,
                    // Open MPI builds the wrong type from a step of -1.
                    is_falling: random.u8(..4) == 0 && step > 1,
                    inner: Box::new(inner),
                };
                (vector, count * bytes)
            }
            4 if depth > 0 => {
                let count = draw_count(random, room.min(5));
                let (mut fields, mut end, mut total) = (Vec::new(), 0, 0);
                for _ in 0..count {
                    let (field, bytes) = Self::draw(random, depth - 1, room / count);
                    let start = end + draw_gap(random);
                    (end, total) = (start + field.span(), total + bytes);
                    fields.push((start, field));
                }
                random.shuffle(&mut fields);
                (Self::Structure(fields), total)
            }
            _ => {
                let size = 1 << random.u32(..4).min(room.ilog2());
                let most = [9, 100, room][random.usize(..3)].min(room / size);
                let count = draw_count(random, most);
                (Self::Elements { size, count }, size * count)
            }
        }
    }

    fn span(&self) -> usize {
        match self {
            Self::Elements { size, count } => size * count,
            Self::Vector {
                count, step, inner, ..
            } => (count - 1) * step + inner.span(),
            Self::Structure(fields) => {
                let ends = fields.iter().map(|(start, field)| start + field.span());
                ends.max().unwrap()
            }
        }
    }

    /// Of every byte, in the order in which they travel.
    fn list_places(&self, origin: usize, places: &mut Vec<usize>) {
        match *self {
            Self::Elements { size, count } => places.extend(origin..origin + size * count),
            Self::Vector {
                count,
                step,
                is_falling,
                ref inner,
            } => {
                for index in 0..count {
                    let index = if is_falling { count - 1 - index } else { index };
                    inner.list_places(origin + index * step, places);
                }
            }
            Self::Structure(ref fields) => {
                for (start, field) in fields {
                    field.list_places(origin + start, places);
                }
            }
        }
    }

    fn datatype(&self) -> Datatype {
        match *self {
            Self::Elements { size, count } => {
                let element = match size {
                    1 => u8::equivalent_datatype(),
                    2 => i16::equivalent_datatype(),
                    4 => f32::equivalent_datatype(),
                    _ => f64::equivalent_datatype(),
                };
                Datatype::contiguous(count as Count, &UncommittedDatatypeRef::from(element))
            }
            Self::Vector {
                count,
                step,
                is_falling,
                ref inner,
            } => {
                let (count, step) = (count as Count, step as Address);
                let vector =
                    |step| Datatype::heterogeneous_vector(count, 1, step, &inner.datatype());
                let last = (count as Address - 1) * step;
                match is_falling {
                    true => Datatype::structured(&[1], &[last], &[vector(-step).as_ref()]),
                    false => vector(step),
                }
            }
            Self::Structure(ref fields) => {
                let starts: Vec<_> = fields.iter().map(|field| field.0 as Address).collect();
                let types: Vec<_> = fields.iter().map(|field| field.1.datatype()).collect();
                let types: Vec<_> = types.iter().map(Datatype::as_ref).collect();
                Datatype::structured(&vec![1; fields.len()], &starts, &types)
            }
        }
    }
}

fn draw_count(random: &mut Rng, most: usize) -> usize {
    [1, 2, 3, random.usize(1..=most), most][random.usize(..5)].min(most)
}

fn draw_gap(random: &mut Rng) -> usize {
    [0, 8, random.usize(..20)][random.usize(..3)]
}

fn resized(datatype: &Datatype, extent: usize) -> Datatype {
    let mut new = datatype.as_raw();
    // SAFETY: the old handle is valid, and the new one has no other owner.
    unsafe {
        ffi::MPI_Type_create_resized(datatype.as_raw(), 0, extent as Address, &mut new);
        Datatype::from_raw(new)
    }
}
