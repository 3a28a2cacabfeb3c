//! What the plugin tells the user.

use super::log::print;
use super::names::{self, Names};
use crate::engine::{Client, Envelope, PeerId, Unmatched};
use crate::openmpi::abi::ProcessName;
use crate::openmpi::objects::comm;
use crate::worker::{Closing, Worker, counters};

/// Longer lists are cut short, with a count of the rest.
pub const LONGEST_LIST: usize = 10;

/// Each line names the rank, as the lines of many may be shuffled together.
pub fn line(names: &Names, text: &str) {
    let lines: String = text
        .lines()
        .map(|line| format!("rank {}: {line}\n", names.us.rank))
        .collect();
    print(&lines);
}

/// The first few of `total` lines, indented.
pub fn list(lines: impl Iterator<Item = String>, total: usize) -> String {
    let mut text: String = lines
        .take(LONGEST_LIST)
        .map(|line| format!("  {line}\n"))
        .collect();
    if total > LONGEST_LIST {
        text += &format!("  ... and {} more\n", total - LONGEST_LIST);
    }
    text
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn arrival(names: &Names, Unmatched { peer, envelope }: Unmatched) -> String {
    format!(
        "from {}, {}",
        names.member(envelope.key.source(), peer),
        names.message(envelope)
    )
}

pub fn truncation(names: &Names, Envelope { key, len }: Envelope, room: usize) {
    let text = format!(
        "a message was truncated: rank {} sent {len} bytes with {} on {}, but the receive had room \
         for {room} bytes; enlarge the buffer or check the counts and datatypes",
        key.source(),
        names::tag(comm::tag(key)),
        names.comm(key.context()),
    );
    line(names, &text);
}

pub fn lost_peer(worker: &Worker<impl Client>, names: &Names, peer: PeerId, cause: Option<&str>) {
    let cause = cause.unwrap_or("it has finalized, and takes no more messages");
    let (ours, theirs) = (worker.host_of(PeerId::SELF), worker.host_of(peer));
    let name = names.peer(peer);
    line(
        names,
        &format!("requests between {ours} and {name} on {theirs} fail: {cause}"),
    );
}

pub fn unreachable(
    worker: &Worker<impl Client>,
    names: &Names,
    name: ProcessName,
    host: Option<&str>,
    cause: &str,
) {
    let (us, them) = (names.us.rank, names.process(name));
    let (ours, theirs) = (
        worker.host_of(PeerId::SELF),
        host.map(|host| format!(" on {host}")),
    );
    print(&format!(
        "rank {us} on {ours} cannot reach {them}{}: {cause}",
        theirs.unwrap_or_default()
    ));
}

fn peers_and_hosts(worker: &Worker<impl Client>, names: &Names, peers: &[PeerId]) -> Vec<String> {
    let peer = |&peer: &PeerId| format!("{} on {}", names.peer(peer), worker.host_of(peer));
    let mut list: Vec<_> = peers.iter().take(LONGEST_LIST).map(peer).collect();
    if peers.len() > LONGEST_LIST {
        list.push(format!("{} more", peers.len() - LONGEST_LIST));
    }
    list
}

pub fn long_close(worker: &Worker<impl Client>, names: &Names, peers: &[PeerId]) {
    let text = format!(
        "closing has waited a minute for {} to take this rank's messages, and goes on waiting; \
         check for a missing receive, or limit the wait with mtl_tagmq_close_timeout",
        peers_and_hosts(worker, names, peers).join(", "),
    );
    line(names, &text);
}

pub fn closing(worker: &Worker<impl Client>, names: &Names, closing: &Closing) {
    if closing.is_graceful() {
        return;
    }
    let mut silent = peers_and_hosts(worker, names, &closing.silent);
    if silent.is_empty() {
        silent.extend(
            closing
                .forced
                .iter()
                .map(|kind| format!("a peer on {kind}")),
        );
    }
    let seconds = closing.waited.as_secs_f64();
    let cost = if closing.has_abandoned {
        ", and unfinished messages were dropped"
    } else {
        ""
    };
    let text = format!(
        "the close was forced after {seconds} s: {} did not answer{cost}; raise \
         mtl_tagmq_close_timeout if it is only slow",
        silent.join(", "),
    );
    line(names, &text);
}

pub fn unreceived(worker: &Worker<impl Client>, names: &Names) {
    let messages = || {
        let all = worker.engine().unmatched_messages();
        all.filter(|message| !crate::coll::is_notice(message.envelope.key.tag))
    };
    let total = messages().count();
    if total > 0 {
        let lines = messages().map(|message| arrival(names, message));
        let text = format!(
            "{} arrived but never received:\n{}",
            count(total, "message"),
            list(lines, total)
        );
        line(names, &text);
    }
}

/// Transports that carried nothing are left out.
pub fn stats(worker: &Worker<impl Client>, names: &Names) {
    let values = counters()
        .into_iter()
        .map(|counter| (counter.read(worker), counter));
    let shown = values.filter(|(value, counter)| *value > 0 || !counter.is_traffic());
    line(
        names,
        &shown
            .map(|(value, counter)| format!("stats: {} {value}\n", counter.name))
            .collect::<String>(),
    );
}
