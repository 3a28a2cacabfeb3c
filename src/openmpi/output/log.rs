//! Standard error: the plugin's own lines, and the `tracing` events that `verbose` prints.

use std::fmt::{self, Write};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::engine::PeerId;

/// By peer. Events come from under the plugin's lock and from any thread, so this has its own.
static PEERS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// In one write, so that ranks do not interleave. A closed standard error is no reason to stop.
pub fn print(text: &str) {
    let lines = text.lines().map(|line| format!("tagmq: {line}\n"));
    let _ = io::Write::write_all(&mut io::stderr(), lines.collect::<String>().as_bytes());
}

/// Ends this rank with a failure, and without Open MPI, which might hide it or carry on.
pub fn exit(text: &str) -> ! {
    print(text);
    // SAFETY: flushing all streams and leaving have no conditions.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(1)
    }
}

pub fn start(verbose: u32, rank: u32) {
    let level = match verbose {
        0 => return,
        1 => Level::INFO,
        2 => Level::DEBUG,
        _ => Level::TRACE,
    };
    *peers() = vec![format!("rank {rank}")];
    // This fails only when a second session finds the first one's logger in place.
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .event_format(Signed { rank })
        .try_init();
}

/// Names the peers that are about to get the numbers from `first` on.
pub fn name_peers(first: PeerId, names: impl Iterator<Item = String>) {
    let mut peers = peers();
    if !peers.is_empty() {
        peers.resize(first.index(), String::new());
        peers.extend(names);
    }
}

fn peers() -> MutexGuard<'static, Vec<String>> {
    PEERS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Signed {
    rank: u32,
}

impl<S, N> FormatEvent<S, N> for Signed
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut parts = Parts::default();
        event.record(&mut parts);
        let (rank, peer) = (self.rank, parts.peer);
        let text = parts.message + &parts.fields;
        (text.lines()).try_for_each(|line| writeln!(writer, "tagmq: rank {rank}: {peer}{line}"))
    }
}

#[derive(Default)]
struct Parts {
    peer: String,
    message: String,
    fields: String,
}

impl Visit for Parts {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match peers().get(value as usize) {
            Some(name) if field.name() == "peer" => self.peer = format!("peer {name}: "),
            _ => self.record_debug(field, &value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}
