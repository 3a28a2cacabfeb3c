//! Guards the fast path without a clock.

use std::fs;
use std::process::Command;

use tagmq_mpi_tests::{Job, Route, require, scratch_folder, succeeds};

/// A little above the count on x86-64. Lower it when the path gets shorter.
const CEILING: f64 = 660.0;

/// The same over PSM2. At this figure a ping-pong takes 1,800, with Debian 12's libpsm2 and libmpi.
const PSM2_CEILING: f64 = 810.0;

/// For a broadcast and a reduction. It holds while each entry keeps its plan in registers.
const COLLECTIVE_CEILING: f64 = 1700.0;

/// For each receive and send. It allows for what happens once in a batch of a hundred.
const RARE: f64 = 0.05;

#[test]
fn a_small_receive_and_send_stay_under_their_ceiling() {
    assert_under(CEILING, Job::local(), "echoes");
}

#[test]
fn short_collectives_stay_under_theirs() {
    assert_under(COLLECTIVE_CEILING, Job::local(), "collective_echoes");
}

#[test]
fn over_psm2_they_stay_under_theirs() {
    if let Some(job) = Job::on(Route::Psm2) {
        // Otherwise the helper would take the messages in between the batches.
        let job = job.set("helper", "0");
        assert_under(PSM2_CEILING, job, "echoes");
    }
}

fn assert_under(ceiling: f64, job: Job, case: &str) {
    let has_valgrind = Command::new("valgrind").arg("--version").output().is_ok();
    if !require(
        has_valgrind && cfg!(target_arch = "x86_64"),
        "valgrind on x86-64",
    ) {
        return;
    }
    let scratch = scratch_folder();
    let folder = scratch.path().display();
    let job = job.limit(120).before_each_rank(&format!(
        "[ $RANK != 0 ] || set -- valgrind --quiet --tool=callgrind --toggle-collect=counted_echo \
         --collect-bus=yes \
         --compress-strings=no --compress-pos=no --callgrind-out-file={folder}/profile \"$@\""
    ));
    let outcome = job.run(&[&format!("socket={folder}/socket"), case]);
    let echoes = outcome.assert_passed().figure("echoes");
    let profile = fs::read_to_string(scratch.path().join("profile")).unwrap();
    let each = own_events(&profile, "Ir") / echoes;
    let atomics = own_events(&profile, "Ge") / echoes;
    println!("the plugin takes {each:.1} instructions to receive and send 8 bytes");
    assert!(
        each > ceiling / 2.0,
        "the profile missed the plugin, or the ceiling is stale"
    );
    assert!(each <= ceiling, "the ceiling is {ceiling}");
    assert!(atomics <= RARE, "each takes {atomics} locked instructions");
}

/// Not under valgrind, which turns a look at the clock into a system call.
#[test]
fn a_small_receive_and_send_make_no_system_call() {
    if !require(
        succeeds(["strace", "true"]),
        "strace, and the right to trace",
    ) {
        return;
    }
    let scratch = scratch_folder();
    let folder = scratch.path().display();
    let trace = format!("[ $RANK != 0 ] || set -- strace -o {folder}/trace \"$@\"");
    let job = Job::local().before_each_rank(&trace);
    let outcome = job.run(&[&format!("socket={folder}/socket"), "echoes"]);
    let echoes = outcome.assert_passed().figure("echoes");
    let trace = fs::read_to_string(scratch.path().join("trace")).unwrap();
    // One byte through the socket begins each batch, and another ends it.
    let is_turn = |line: &&str| line.contains(r#""\0", 1"#);
    let calls = Vec::from_iter(trace.lines());
    let first = calls
        .iter()
        .position(is_turn)
        .expect("the trace has the turns");
    let last = calls.iter().rposition(is_turn).unwrap();
    let others = Vec::from_iter(calls[first..last].iter().filter(|line| !is_turn(line)));
    assert!(last - first >= 100, "the trace missed the batches");
    assert!(others.len() as f64 / echoes <= RARE, "{others:#?}");
}

/// Those of the plugin, leaving out what it calls elsewhere.
fn own_events(profile: &str, event: &str) -> f64 {
    let names = profile.lines().find(|line| line.starts_with("events:"));
    let mut names = names.expect("a profile names its events").split(' ');
    let column = names.position(|name| name == event).expect("it is counted");
    let (mut lines, mut is_inside, mut total) = (profile.lines(), false, 0);
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_inside = object.ends_with("mca_mtl_tagmq.so");
        } else if line.starts_with("calls=") {
            // The cost of the call, which its target counts too.
            lines.next();
        } else if is_inside && line.starts_with(|first: char| first.is_ascii_digit()) {
            let cost = line.split_whitespace().nth(column);
            total += cost.map_or(0, |cost| cost.parse::<u64>().unwrap());
        }
    }
    total as f64
}
