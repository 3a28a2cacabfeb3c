//! All-to-all, in its three forms. Long blocks, and those on a host, go straight to their readers.
//! Short ones cross the network in one message for each pair of hosts.

use super::in_each_form;
use super::pairs::{Exchange, Partners, Side};
use super::verbs::Call;
use crate::coll::buffers::{Blocks, Span};
use crate::coll::call::Outcome;
use crate::coll::team::{Failure, Kind};
use crate::coll::topology::wrap;
use crate::coll::writer::{Audience, Readers};

/// A longer block costs more to copy twice over than to send by itself.
const LONGEST_BUNDLED: usize = 1 << 10;
/// The longest message between two hosts, all of which one member has to sort.
const BUNDLE_LEN: usize = 512 << 10;
/// Up to this, blocks may take several flights, where that saves most of the messages.
const LONGEST_RELAYED: usize = 128;

/// A record is a block's length in two bytes, and then the block.
const HEADER_LEN: usize = 2;
/// In place of the length of a block that goes by itself.
const LONG: u16 = u16::MAX;

#[in_each_form]
#[inline(always)]
pub async fn alltoall(
    call: Call<'_>,
    sent: Blocks<'_>,
    received: Blocks<'_>,
    is_in_place: bool,
) -> Outcome {
    let topology = call.topology();
    match topology.hosts {
        1 => directly(call, [sent, received], [&[], &[]], is_in_place).await,
        _ => across_hosts(call, sent, received, is_in_place).await,
    }
}

/// Leaves out the ranks whose blocks are `done`, in each direction.
#[in_each_form]
#[inline(always)]
async fn directly(
    call: Call<'_>,
    [sent, received]: [Blocks<'_>; 2],
    done: [&[bool]; 2],
    is_in_place: bool,
) -> Outcome {
    let rank = call.topology().rank;
    let exchange = Exchange {
        sent: Side(sent, Partners::AllBut(done[0])),
        received: Side(received, Partners::AllBut(done[1])),
        own: (!is_in_place).then_some((rank, rank)),
        is_in_place,
    };
    exchange.run(call).await
}

#[in_each_form]
#[inline(never)]
async fn across_hosts(
    call: Call<'_>,
    sent: Blocks<'_>,
    received: Blocks<'_>,
    is_in_place: bool,
) -> Outcome {
    let topology = call.topology();
    let widest = topology.widest;
    let even_len = (call.kind == Kind::Alltoall).then(|| sent.len(0));
    let relays = widest * topology.size.next_power_of_two().ilog2() as usize;
    let longest = (BUNDLE_LEN / widest / widest).min(LONGEST_BUNDLED);
    let done = match even_len {
        Some(len) if len <= LONGEST_RELAYED && topology.hosts > 2 * relays => {
            return relayed(call, sent, received, len).await;
        }
        Some(len) if len > longest => Default::default(),
        _ if widest == 1 => Default::default(),
        _ => bundled(call, sent, received, even_len.unwrap_or(longest)).await?,
    };
    directly(call, [sent, received], [&done[0], &done[1]], is_in_place).await
}

/// Bruck's algorithm: a block moves by each bit of the distance that it has to go.
#[in_each_form]
#[inline(never)]
async fn relayed(call: Call<'_>, sent: Blocks<'_>, received: Blocks<'_>, len: usize) -> Outcome {
    call.total.set(len);
    let (rank, size) = (call.topology().rank, call.topology().size);
    let [held, outgoing, incoming] = [size, size / 2, size / 2].map(|it| call.scratch(it * len));
    let block = |span: Span, at: usize| span.at(at * len, len);
    for distance in 0..size {
        sent.read(wrap(rank + distance, size), 0, block(held, distance));
    }
    for bit in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let moving = || (0..size).filter(|distance| distance & bit != 0).enumerate();
        let moved_len = moving().count() * len;
        let expected = call.expect(wrap(rank + size - bit, size), incoming.at(0, moved_len));
        moving().for_each(|(at, distance)| block(outgoing, at).copy_from(block(held, distance)));
        call.send(wrap(rank + bit, size), outgoing.at(0, moved_len));
        call.arrival(expected).await?;
        moving().for_each(|(at, distance)| block(held, distance).copy_from(block(incoming, at)));
        call.sent().await?;
    }
    for distance in 0..size {
        let source = wrap(rank + size - distance, size);
        call.store(received, source, 0, block(held, distance));
    }
    Ok(())
}

/// A bin is scratch space that records are added to.
struct Bin {
    room: Span,
    len: usize,
}

impl Bin {
    /// A bin with room for each of these lengths.
    fn several(call: Call<'_>, lens: impl Iterator<Item = usize> + Clone) -> Vec<Self> {
        let (all, mut end) = (call.scratch(lens.clone().sum()), 0);
        Vec::from_iter(lens.map(|len| {
            end += len;
            let room = all.part(end - len..end);
            Self { room, len: 0 }
        }))
    }

    fn grow(&mut self, len: usize) -> Outcome<Span> {
        self.len += len;
        match self.len <= self.room.len() {
            true => Ok(self.room.part(self.len - len..self.len)),
            false => Err(Failure::Length),
        }
    }

    fn contents(&self) -> Span {
        self.room.at(0, self.len)
    }
}

/// Takes so many records from the front.
fn take_records(records: &mut Span, count: usize) -> Outcome<Span> {
    let mut len = 0;
    for _ in 0..count {
        let header = records.at(len, HEADER_LEN).bytes().try_into();
        len += match u16::from_le_bytes(header.map_err(|_| Failure::Length)?) {
            LONG => HEADER_LEN,
            block_len => HEADER_LEN + usize::from(block_len),
        };
    }
    let taken = records.at(0, len);
    *records = records.part(len..records.len());
    (taken.len() == len).then_some(taken).ok_or(Failure::Length)
}

/// The members of a host share out the other hosts. The agent for one collects the blocks that go
/// there, and hands out those that come from there.
///
/// Returns the ranks whose blocks have been sent, and those whose blocks have been received.
#[in_each_form]
#[inline(never)]
async fn bundled(
    call: Call<'_>,
    sent: Blocks<'_>,
    received: Blocks<'_>,
    longest: usize,
) -> Outcome<[Vec<bool>; 2]> {
    let topology = call.topology();
    let (index, width) = (topology.index, topology.width);
    let hosts_of = |agent: usize| {
        let hosts = (agent..topology.hosts).step_by(width);
        hosts.filter(|&host| host != topology.host)
    };
    let ranks_of = |agent: usize| {
        let ranks = hosts_of(agent).flat_map(|host| topology.ranks_on(host));
        ranks.map(|&rank| rank as usize)
    };
    let agents = || (0..width.min(topology.hosts)).filter(|&it| hosts_of(it).next().is_some());
    let (record_len, mut done) = (
        HEADER_LEN + longest,
        [(); 2].map(|()| vec![false; topology.size]),
    );
    let width_of = |host: usize| topology.ranks_on(host).len();
    let message_lens = hosts_of(index).map(|host| width * width_of(host) * record_len);
    let [mut outgoing, incoming] = [(); 2].map(|()| Bin::several(call, message_lens.clone()));
    let partner = |host: usize| topology.rank_at(host, topology.host);
    let expected =
        (hosts_of(index).zip(&incoming)).map(|(it, bin)| call.expect(partner(it), bin.room));
    let expected = Vec::from_iter(expected);

    let mut own = Span::EMPTY;
    for agent in agents() {
        let short_len = |rank: usize| Some(sent.len(rank)).filter(|&len| len <= longest);
        let len = (ranks_of(agent).map(|rank| HEADER_LEN + short_len(rank).unwrap_or(0))).sum();
        let draft = match agent == index {
            true => None,
            false => Some(call.draft(Readers::one(agent), len, len).await?),
        };
        let room = (draft.as_ref()).map_or_else(|| call.scratch(len), |draft| draft.room);
        let mut bin = Bin { room, len: 0 };
        for rank in ranks_of(agent) {
            let header = short_len(rank).map_or(LONG, |len| len as u16);
            (bin.grow(HEADER_LEN)?.room()).copy_from_slice(&header.to_le_bytes());
            sent.read(rank, 0, bin.grow(short_len(rank).unwrap_or(0))?);
            done[0][rank] = header != LONG;
        }
        match draft {
            Some(draft) => call.publish(draft),
            None => own = room,
        }
    }
    if !expected.is_empty() {
        call.prefetch(topology.others(), Audience::One);
        for member in 0..width {
            let post = match member == index {
                true => None,
                false => Some(call.read_any(member, Audience::One).await?),
            };
            let mut records = post.as_ref().map_or(own, |post| post.bytes);
            for (host, bin) in hosts_of(index).zip(&mut outgoing) {
                let taken = take_records(&mut records, width_of(host))?;
                bin.grow(taken.len())?.copy_from(taken);
            }
        }
        (hosts_of(index).zip(&outgoing))
            .for_each(|(it, bin)| call.send(partner(it), bin.contents()));
    }
    call.next_round();

    if !expected.is_empty() {
        let len = ranks_of(index).count() * record_len;
        let mut bins = Bin::several(call, std::iter::repeat_n(len, width));
        for ((host, message), expected) in hosts_of(index).zip(&incoming).zip(expected) {
            let mut records = message.room.at(0, call.any_arrival(expected).await?.0);
            for _ in 0..width_of(host) {
                for bin in &mut bins {
                    let taken = take_records(&mut records, 1)?;
                    bin.grow(taken.len())?.copy_from(taken);
                }
            }
        }
        for member in topology.others() {
            call.post(Readers::one(member), bins[member].contents())
                .await?;
        }
        own = bins[index].contents();
    }
    for agent in agents() {
        let post = match agent == index {
            true => None,
            false => Some(call.read_any(agent, Audience::One).await?),
        };
        let mut records = post.as_ref().map_or(own, |post| post.bytes);
        for rank in ranks_of(agent) {
            let record = take_records(&mut records, 1)?;
            call.store(received, rank, 0, record.part(HEADER_LEN..record.len()));
            done[1][rank] = !record.bytes().starts_with(&LONG.to_le_bytes());
        }
    }
    call.next_round();
    Ok(done)
}
