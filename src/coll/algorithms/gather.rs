//! Gather and scatter. Short blocks of one length cross the network together, along a tree of the
//! hosts. Any others go straight between the root and each member.

use std::ops::Range;

use super::in_each_form;
use super::pairs::{Exchange, Partners, Side};
use super::verbs::Call;
use crate::coll::buffers::{Blocks, Span};
use crate::coll::call::Outcome;
use crate::coll::shapes::Binomial;
use crate::coll::team::Kind;
use crate::coll::topology::{Topology, wrap};
use crate::coll::writer::{Audience, Readers};

/// Copying a longer block at each level of the tree costs more than a message of its own.
const LONGEST_BUNDLED: usize = 2 << 10;

/// A bundle is the blocks of a subtree of hosts, which the first host's head holds.
struct Bundle<'a> {
    topology: &'a Topology,
    root: usize,
    node: Binomial,
    block_len: usize,
    bytes: Span,
}

impl<'a> Bundle<'a> {
    /// `Err` gives the head's index, if that is not ours.
    fn new(call: Call<'a>, root: usize, block_len: usize) -> Result<Self, usize> {
        call.total.set(block_len);
        let topology = call.topology();
        let size = topology.hosts;
        let place = wrap(topology.host + size - topology.place(root).0, size);
        let head = topology.local_index(root).unwrap_or(0);
        if head != topology.index {
            return Err(head);
        }
        let node = Binomial { place, size };
        let members = topology.members_of(topology.host, node.subtree().len());
        Ok(Self {
            topology,
            root,
            node,
            block_len,
            bytes: call.scratch(members * block_len),
        })
    }

    /// Blocks lie host by host, from ours round.
    fn block(&self, at: usize) -> Span {
        self.bytes.at(at * self.block_len, self.block_len)
    }

    fn head_at(&self, place: usize) -> usize {
        let host = wrap(self.topology.place(self.root).0 + place, self.node.size);
        match place {
            0 => self.root,
            _ => self.topology.rank_at(host, 0),
        }
    }

    /// Each child's head, with its part of the bundle.
    fn children(&self) -> impl Iterator<Item = (usize, Span)> {
        let offset = |place: usize| {
            let hosts = place - self.node.place;
            self.topology.members_of(self.topology.host, hosts) * self.block_len
        };
        self.node.subtrees().map(move |Range { start, end }| {
            let part = self.bytes.part(offset(start)..offset(end));
            (self.head_at(start), part)
        })
    }
}

#[inline(always)]
fn is_bundled(call: Call<'_>, len: usize) -> bool {
    matches!(call.kind, Kind::Gather | Kind::Scatter)
        && call.topology().hosts > 1
        && len <= LONGEST_BUNDLED
}

#[in_each_form]
#[inline(always)]
pub async fn gather(
    call: Call<'_>,
    sent: Option<Blocks<'_>>,
    received: Blocks<'_>,
    root: usize,
) -> Outcome {
    let (topology, own) = (call.topology(), sent.unwrap_or(Blocks::NONE));
    let len = sent.map_or_else(|| received.len(root), |sent| sent.len(0));
    if !is_bundled(call, len) {
        let is_root = topology.rank == root;
        let exchange = Exchange {
            sent: Side(
                own,
                if is_root {
                    Partners::Nobody
                } else {
                    Partners::One(root)
                },
            ),
            received: match is_root {
                true => Side(received, Partners::AllBut(&[])),
                false => Side::NONE,
            },
            own: (is_root && sent.is_some()).then_some((0, root)),
            is_in_place: false,
        };
        return exchange.run(call).await;
    }
    gather_bundles(call, sent, received, root, len).await
}

#[in_each_form]
#[inline(never)]
async fn gather_bundles(
    call: Call<'_>,
    sent: Option<Blocks<'_>>,
    received: Blocks<'_>,
    root: usize,
    len: usize,
) -> Outcome {
    let (topology, own) = (call.topology(), sent.unwrap_or(Blocks::NONE));
    let bundle = match Bundle::new(call, root, len) {
        Ok(bundle) => bundle,
        Err(head) => {
            let draft = call.draft(Readers::one(head), len, len).await?;
            own.read(0, 0, draft.room);
            call.publish(draft);
            return Ok(());
        }
    };
    for (head, part) in bundle.children() {
        call.expect(head, part);
    }
    sent.inspect(|sent| sent.read(0, 0, bundle.block(topology.index)));
    call.prefetch(topology.others(), Audience::One);
    for member in topology.others() {
        (call.fetch(member, Audience::One, bundle.block(member))).await?;
    }
    call.arrivals().await?;
    if let Some(parent) = bundle.node.parent() {
        call.send(bundle.head_at(parent), bundle.bytes);
        return Ok(());
    }
    for (at, rank) in topology.ranks_from(topology.host).enumerate() {
        if rank != root || sent.is_some() {
            call.store(received, rank, 0, bundle.block(at));
        }
    }
    Ok(())
}

#[in_each_form]
#[inline(always)]
pub async fn scatter(
    call: Call<'_>,
    sent: Blocks<'_>,
    received: Option<Blocks<'_>>,
    root: usize,
) -> Outcome {
    let (topology, own) = (call.topology(), received.unwrap_or(Blocks::NONE));
    let is_root = topology.rank == root;
    let len = if is_root { sent.len(root) } else { own.len(0) };
    if !is_bundled(call, len) {
        let exchange = Exchange {
            sent: match is_root {
                true => Side(sent, Partners::AllBut(&[])),
                false => Side::NONE,
            },
            received: Side(
                own,
                if is_root {
                    Partners::Nobody
                } else {
                    Partners::One(root)
                },
            ),
            own: (is_root && received.is_some()).then_some((root, 0)),
            is_in_place: false,
        };
        return exchange.run(call).await;
    }
    scatter_bundles(call, sent, received, root, len).await
}

#[in_each_form]
#[inline(never)]
async fn scatter_bundles(
    call: Call<'_>,
    sent: Blocks<'_>,
    received: Option<Blocks<'_>>,
    root: usize,
    len: usize,
) -> Outcome {
    let (topology, own) = (call.topology(), received.unwrap_or(Blocks::NONE));
    let bundle = match Bundle::new(call, root, len) {
        Ok(bundle) => bundle,
        Err(head) => {
            call.store(own, 0, 0, call.read(head, Audience::One, len).await?.bytes);
            return Ok(());
        }
    };
    match bundle.node.parent() {
        Some(parent) => call.receive(bundle.head_at(parent), bundle.bytes).await?,
        None => {
            for (at, rank) in topology.ranks_from(topology.host).enumerate() {
                sent.read(rank, 0, bundle.block(at));
            }
        }
    }
    (bundle.children()).for_each(|(head, part)| call.send(head, part));
    for member in topology.others() {
        (call.post(Readers::one(member), bundle.block(member))).await?;
    }
    if received.is_some() {
        call.store(own, 0, 0, bundle.block(topology.index));
    }
    Ok(())
}
