//! This process's use of MPI, from its start to its end.

use std::path::Path;
use std::str::FromStr;
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;
use mpi::{Rank, Threading, ffi};

/// Room for buffered sends. Pages that are never used cost nothing.
const ATTACHED_BYTES: usize = 256 << 20;

struct Place {
    rank: Rank,
    ranks: Rank,
    is_spawned: bool,
}

/// MPI_COMM_WORLD, starting MPI if need be.
pub fn world() -> SimpleCommunicator {
    place();
    SimpleCommunicator::world()
}

pub fn rank() -> Rank {
    place().rank
}

pub fn ranks() -> Rank {
    place().ranks
}

/// Rank 0 and this one do the talking. On two hosts they are apart if the ranks are even in number.
pub fn last() -> Rank {
    ranks() - 1
}

/// The ranks after and before this one, in a ring.
pub fn neighbours() -> (Rank, Rank) {
    ((rank() + 1) % ranks(), (rank() + last()) % ranks())
}

pub fn speaks_for_the_job() -> bool {
    rank() == 0 && !place().is_spawned
}

fn place() -> &'static Place {
    static PLACE: OnceLock<Place> = OnceLock::new();
    PLACE.get_or_init(|| {
        let wanted = match argument("threads", 0) {
            0 => Threading::Single,
            _ => Threading::Multiple,
        };
        let (mut universe, given) = mpi::initialize_with_threading(wanted).unwrap();
        assert_eq!(given, wanted);
        universe.set_buffer_size(ATTACHED_BYTES);
        let world = universe.world();
        // Its destructor would do more than MPI_Finalize, and hide what a program may leave undone.
        std::mem::forget(universe);
        Place {
            rank: world.rank(),
            ranks: world.size(),
            // Dropping the handle would disconnect it.
            is_spawned: world.parent().map(std::mem::forget).is_some(),
        }
    })
}

/// Ends MPI, unless it has ended already.
pub fn finalize() {
    static FINALIZED: Once = Once::new();
    place();
    // SAFETY: MPI has started, and ends once.
    FINALIZED.call_once(|| assert_eq!(unsafe { ffi::MPI_Finalize() }, 0));
}

/// The value of `NAME=VALUE` on the command line.
pub fn argument<T: FromStr>(name: &str, default: T) -> T {
    let value = |word: String| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    match std::env::args().find_map(value) {
        Some(text) => (text.parse().ok()).unwrap_or_else(|| panic!("{name} cannot be {text:?}")),
        None => default,
    }
}

/// Runs `work` with its index on `count` threads at once.
pub fn on_threads(count: usize, work: impl Fn(usize) + Sync) {
    place();
    let work = &work;
    thread::scope(|scope| (0..count).for_each(|index| drop(scope.spawn(move || work(index)))));
}

/// Waits outside MPI until `condition` holds.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The value of one `NAME: VALUE` line in a file of /proc.
pub fn proc_field(file: impl AsRef<Path>, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().trim_end_matches(" kB").to_owned()
}

/// The most memory that this process has had resident.
pub fn peak_kib() -> u64 {
    proc_field("/proc/self/status", "VmHWM").parse().unwrap()
}
