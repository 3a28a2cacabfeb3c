//! What the plugin tells the user.

use super::client::Requests;
use super::comm;
use super::modex::ProcessName;
use super::names::{self, Names};
use crate::engine::{Envelope, PeerId, Unmatched};
use crate::openmpi::log::print;
use crate::worker::{Closing, Worker, counters};

/// Longer lists are cut short, with a count of the rest.
pub const LONGEST_LIST: usize = 10;

/// Each line names the rank, as the lines of many may be shuffled together.
pub fn say(names: &Names, text: &str) {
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
    say(names, &text);
}

pub fn lost_peer(worker: &Worker<Requests>, names: &Names, peer: PeerId, cause: Option<&str>) {
    let cause = cause.unwrap_or("it has finalized, and takes no more messages");
    let (ours, theirs) = (worker.host_of(PeerId::SELF), worker.host_of(peer));
    let name = names.peer(peer);
    say(
        names,
        &format!("requests between {ours} and {name} on {theirs} fail: {cause}"),
    );
}

pub fn unreachable(
    worker: &Worker<Requests>,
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

fn peers_and_hosts(worker: &Worker<Requests>, names: &Names, peers: &[PeerId]) -> Vec<String> {
    let peer = |&peer: &PeerId| format!("{} on {}", names.peer(peer), worker.host_of(peer));
    let mut list: Vec<_> = peers.iter().take(LONGEST_LIST).map(peer).collect();
    if peers.len() > LONGEST_LIST {
        list.push(format!("{} more", peers.len() - LONGEST_LIST));
    }
    list
}

pub fn long_close(worker: &Worker<Requests>, names: &Names, peers: &[PeerId]) {
    let text = format!(
        "closing has waited a minute for {} to take this rank's messages, and goes on waiting; \
         check for a missing receive, or limit the wait with mtl_tagmq_close_timeout",
        peers_and_hosts(worker, names, peers).join(", "),
    );
    say(names, &text);
}

pub fn closing(worker: &Worker<Requests>, names: &Names, closing: &Closing) {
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
    say(names, &text);
}

pub fn unreceived(worker: &Worker<Requests>, names: &Names) {
    let total = worker.engine.unmatched_messages().count();
    if total > 0 {
        let lines = worker
            .engine
            .unmatched_messages()
            .map(|message| arrival(names, message));
        let text = format!(
            "{} arrived but never received:\n{}",
            count(total, "message"),
            list(lines, total)
        );
        say(names, &text);
    }
}

/// Transports that carried nothing are left out.
pub fn stats(worker: &Worker<Requests>, names: &Names) {
    let values = counters()
        .into_iter()
        .map(|counter| (counter.read(worker), counter));
    let shown = values.filter(|(value, counter)| *value > 0 || !counter.is_traffic());
    say(
        names,
        &shown
            .map(|(value, counter)| format!("stats: {} {value}\n", counter.name))
            .collect::<String>(),
    );
}
