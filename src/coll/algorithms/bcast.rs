//! Broadcast. As with a message, the root's length counts, and a member takes what it has room for.

use super::in_each_form;
use super::verbs::Call;
use crate::coll::buffers::Blocks;
use crate::coll::call::Outcome;
use crate::coll::shapes::{Binomial, CHUNK_LEN, cuts, fragment_len};
use crate::coll::team::Failure;
use crate::coll::topology::wrap;
use crate::coll::writer::Audience;

/// More than this is announced, and then follows in chunks.
const LONGEST_WHOLE: usize = 32 << 10;
/// The chunks that the root has on their way at one time.
const DEPTH: usize = 4;

#[in_each_form]
#[inline(always)]
pub async fn bcast(call: Call<'_>, data: Blocks<'_>, root: usize) -> Outcome {
    let topology = call.topology();
    let (root_host, root_index) = topology.place(root);
    let head = if root_host == topology.host {
        root_index
    } else {
        0
    };
    let announced = match (topology.index == head, topology.hosts) {
        (true, 1) => share(call, data, data.len(0)).await.map(|()| None)?,
        (true, _) => pass_on(call, data, root).await?,
        (false, _) => take(call, data, head).await?,
    };
    match announced {
        None => Ok(()),
        Some(total) => in_chunks(call, data, root, total).await,
    }
}

#[in_each_form]
#[inline(always)]
async fn share(call: Call<'_>, data: Blocks<'_>, total: usize) -> Outcome {
    for piece in
        cuts(total, fragment_len(total, call.topology())).filter(|_| call.topology().width > 1)
    {
        let draft = call.draft(call.everybody(), piece.len(), total).await?;
        data.read(0, piece.start, draft.room);
        call.publish(draft);
        call.next_round();
    }
    Ok(())
}

/// Returns the length if the head only announces it.
#[in_each_form]
#[inline(always)]
async fn take(call: Call<'_>, data: Blocks<'_>, head: usize) -> Outcome<Option<usize>> {
    let mut offset = 0;
    loop {
        let post = call.read_any(head, Audience::Shared).await?;
        call.store(data, 0, offset, post.bytes);
        call.next_round();
        offset += post.bytes.len();
        if offset >= post.total || post.bytes.is_empty() {
            return Ok((offset < post.total).then_some(post.total));
        }
    }
}

/// The part of each host's head: the data, or else its length, goes down a tree of the hosts.
#[in_each_form]
#[inline(never)]
async fn pass_on(call: Call<'_>, data: Blocks<'_>, root: usize) -> Outcome<Option<usize>> {
    let topology = call.topology();
    let (root_host, size) = (topology.place(root).0, topology.hosts);
    let place = wrap(topology.host + size - root_host, size);
    let head_at = |place: usize| match place {
        0 => root,
        _ => topology.rank_at(wrap(root_host + place, size), 0),
    };
    let (node, room) = (Binomial { place, size }, call.scratch(LONGEST_WHOLE));
    let (message, is_length) = match (node.parent(), data.len(0)) {
        (Some(parent), _) => {
            let (len, flag) = call.any_arrival(call.expect(head_at(parent), room)).await?;
            (room.at(0, len), flag)
        }
        (None, len @ ..=LONGEST_WHOLE) => {
            let whole = data.span(0).unwrap_or(room.at(0, len));
            data.read(0, 0, whole);
            (whole, false)
        }
        (None, len) => {
            (room.at(0, 8).room()).copy_from_slice(&(len as u64).to_le_bytes());
            (room.at(0, 8), true)
        }
    };
    for subtree in node.subtrees() {
        call.send_flagged(head_at(subtree.start), message, is_length);
    }
    if !is_length {
        share(call, Blocks::single(message), message.len()).await?;
        if place > 0 {
            call.store(data, 0, 0, message);
        }
        return Ok(None);
    }
    let total = message.bytes().try_into().map_err(|_| Failure::Length)?;
    let total = u64::from_le_bytes(total) as usize;
    if topology.width > 1 {
        call.publish(call.draft(call.everybody(), 0, total).await?);
    }
    call.next_round();
    Ok(Some(total))
}

/// The root sends each chunk to the top of a binary tree of the other hosts. There the members
/// take turns to receive a chunk, pass it on and post it.
#[in_each_form]
#[inline(never)]
async fn in_chunks(call: Call<'_>, data: Blocks<'_>, root: usize, total: usize) -> Outcome {
    call.total.set(total);
    let topology = call.topology();
    let ((root_host, root_index), hosts) = (topology.place(root), topology.hosts);
    let (place, width) = (
        wrap(topology.host + hosts - root_host, hosts),
        topology.width,
    );
    let carrier = |place: usize, chunk: usize| match place {
        0 => root,
        _ => topology.rank_at(wrap(root_host + place, hosts), chunk),
    };
    let children = (2 * place).max(1)..(2 * place + 2).min(hosts);
    // A deep tree needs more chunks, to be busy at every level.
    let chunk_len = (total / hosts.ilog2() as usize / 2).clamp(LONGEST_WHOLE, CHUNK_LEN);
    let direct = data.span(0).filter(|span| span.len() >= total);
    let slots = call.scratch(direct.map_or(DEPTH * chunk_len, |_| 0));
    let turn_len = if place == 0 { 1 } else { width };
    let room = |chunk: usize| {
        let len = chunk_len.min(total - chunk * chunk_len);
        match direct {
            Some(span) => span.at(chunk * chunk_len, len),
            None => slots.at(chunk / turn_len % DEPTH * chunk_len, len),
        }
    };
    let expect = |chunk: usize| {
        (place > 0 && chunk * chunk_len < total)
            .then(|| call.expect(carrier(place / 2, chunk), room(chunk)))
    };
    let mut expected = expect(topology.index);
    for (chunk, piece) in cuts(total, chunk_len).enumerate() {
        let writer = if place == 0 {
            root_index
        } else {
            chunk % width
        };
        if writer != topology.index {
            let post = call.read(writer, Audience::Shared, piece.len()).await?;
            call.store(data, 0, piece.start, post.bytes);
        } else {
            // That frees this chunk's slot, and the next one's.
            call.sent_but((DEPTH - 2) * children.len()).await?;
            match std::mem::replace(&mut expected, expect(chunk + width)) {
                Some(expected) => call.arrival(expected).await?,
                None => data.read(0, piece.start, room(chunk)),
            }
            for child in children.clone() {
                call.send(carrier(child, chunk), room(chunk));
            }
            if width > 1 {
                call.post(call.everybody(), room(chunk)).await?;
            }
            if place > 0 {
                call.store(data, 0, piece.start, room(chunk));
            }
        }
        call.next_round();
    }
    Ok(())
}
