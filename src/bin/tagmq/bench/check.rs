//! Checks every byte of messages on both sides of each size at which some protocol changes.
//!
//! Each message has buffers that are mapped for it and unmapped after it. The next gets the same
//! addresses with other pages, which exposes a registration that an adapter's library has kept.

use memmap2::MmapMut;

use super::mpi::Mpi;

/// Bytes after a receive's data, which must be left alone.
const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;
/// Messages with gaps are blocks of this many bytes, each followed by as many that are not sent.
const BLOCK: usize = 24;
const LARGEST: usize = (4 << 20) + 1;
/// Each message starts at one of this many places in the reference.
const STARTS: usize = 65_521;

/// One way for a message to meet its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    ReceiveFirst,
    SendFirst,
    Synchronous,
    Gathered,
    Scattered,
}

/// What was checked.
#[derive(Default)]
pub struct Checked {
    pub messages: usize,
    pub bytes: usize,
}

/// An error describes the first wrong byte that this rank received.
pub fn run(mpi: &Mpi) -> Result<Checked, String> {
    let (reference, mut checked) = (reference(), Checked::default());
    for (len, way) in messages() {
        for sender in [0, 1] {
            let data = &reference[checked.messages * 257 % STARTS..][..len];
            match mpi.rank == sender {
                true => send(mpi, data, way),
                false => receive(mpi, data, way).map_err(|wrong| {
                    format!("in a message of {len} bytes {}, {wrong}", way.text())
                })?,
            }
            checked.messages += 1;
            checked.bytes += len;
        }
    }
    Ok(checked)
}

fn messages() -> impl Iterator<Item = (usize, Way)> {
    // Packets are a power of two, less the headers of tagmq or of a library.
    let below = [256, 128, 40, 0];
    let powers = (9..=18).flat_map(move |bits| below.map(|less| (1_usize << bits) - less));
    let edges = powers
        .chain([16_000, 64_000, 1 << 20])
        .flat_map(|edge| [edge, edge + 1]);
    let both = |len| [(len, Way::ReceiveFirst), (len, Way::SendFirst)];
    let others = [1, 11, 336, 337, 683, 2731, 11_000]
        .into_iter()
        .flat_map(|blocks| {
            [Way::Synchronous, Way::Gathered, Way::Scattered].map(|way| (blocks * BLOCK, way))
        });
    (0..=257)
        .chain(edges)
        .chain([LARGEST])
        .flat_map(both)
        .chain(others)
}

fn send(mpi: &Mpi, data: &[u8], way: Way) {
    let mut mapping = fresh(2 * data.len());
    let buffer = &mut mapping[misalignment(data)..];
    let blocks = (way == Way::Gathered).then(|| mpi.blocks(data.len() / BLOCK, BLOCK));
    lay_out(data, buffer, blocks.is_some());
    if way == Way::ReceiveFirst {
        mpi.signal(mpi.peer);
    }
    mpi.batch(|batch| {
        match (&blocks, way) {
            (Some(blocks), _) => batch.send_blocks(buffer, blocks),
            (None, Way::Synchronous) => batch.send_synchronously(&buffer[..data.len()]),
            (None, _) => batch.send(&buffer[..data.len()], 0),
        }
        if way == Way::SendFirst {
            mpi.signal(mpi.rank);
        }
    });
    // A layer that still had use for the buffer would now deliver this.
    buffer[..data.len()].fill(!UNTOUCHED);
}

fn receive(mpi: &Mpi, data: &[u8], way: Way) -> Result<(), String> {
    let blocks = (way == Way::Scattered).then(|| mpi.blocks(data.len() / BLOCK, BLOCK));
    let room = data.len() * if blocks.is_some() { 2 } else { 1 } + GUARD;
    let (mut mapping, mut expected) = (fresh(room), vec![UNTOUCHED; room]);
    let buffer = &mut mapping[misalignment(data)..][..room];
    buffer.fill(UNTOUCHED);
    lay_out(data, &mut expected, blocks.is_some());
    if way == Way::SendFirst {
        mpi.signal(mpi.peer);
    }
    mpi.batch(|batch| {
        match &blocks {
            Some(blocks) => batch.receive_blocks(buffer, blocks),
            None => batch.receive(buffer, mpi.peer, 0),
        }
        if way == Way::ReceiveFirst {
            mpi.signal(mpi.rank);
        }
    });
    if *buffer == expected {
        return Ok(());
    }
    let at = (buffer.iter().zip(&expected))
        .take_while(|(got, due)| got == due)
        .count();
    let (got, due) = (buffer[at], expected[at]);
    Err(format!(
        "byte {at} of the buffer is {got:#04x} and should be {due:#04x}"
    ))
}

fn lay_out(data: &[u8], buffer: &mut [u8], has_gaps: bool) {
    if !has_gaps {
        return buffer[..data.len()].copy_from_slice(data);
    }
    for (block, place) in data.chunks(BLOCK).zip(buffer.chunks_mut(2 * BLOCK)) {
        place[..BLOCK].copy_from_slice(block);
    }
}

fn fresh(len: usize) -> MmapMut {
    MmapMut::map_anon(len + 8).expect("a rank has a few MiB of memory")
}

fn misalignment(data: &[u8]) -> usize {
    data.len() / 2 % 8
}

/// The same random bytes on both ranks.
fn reference() -> Vec<u8> {
    let words = (LARGEST + STARTS).div_ceil(8);
    let (mut bytes, mut state) = (Vec::with_capacity(8 * words), 0x9e37_79b9_7f4a_7c15_u64);
    for _ in 0..words {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes
}

impl Way {
    fn text(self) -> &'static str {
        match self {
            Self::ReceiveFirst => "whose receive was posted first",
            Self::SendFirst => "that came before its receive",
            Self::Synchronous => "sent synchronously",
            Self::Gathered => "sent with gaps",
            Self::Scattered => "received with gaps",
        }
    }
}
