//! Guards the fast path without a clock.

use std::fs;
use std::process::Command;

use tagmq_mpi_tests::{Job, require, scratch_folder};

/// About 10% above the count on x86-64. Lower it when the path gets shorter.
const CEILING: f64 = 660.0;

#[test]
fn a_small_receive_and_send_stay_under_their_ceiling() {
    let has_valgrind = Command::new("valgrind").arg("--version").output().is_ok();
    if !require(
        has_valgrind && cfg!(target_arch = "x86_64"),
        "valgrind on x86-64",
    ) {
        return;
    }
    let scratch = scratch_folder();
    let folder = scratch.path().display();
    let job = Job::local().limit(120).before_each_rank(&format!(
        "[ $RANK != 0 ] || set -- valgrind --quiet --tool=callgrind --toggle-collect=counted_echo \
         --compress-strings=no --compress-pos=no --callgrind-out-file={folder}/profile \"$@\""
    ));
    let outcome = job.run(&[&format!("socket={folder}/socket"), "echoes"]);
    let echoes = outcome.assert_passed().figure("echoes");
    let profile = fs::read_to_string(scratch.path().join("profile")).unwrap();
    let each = own_instructions(&profile, "mca_mtl_tagmq.so") as f64 / echoes;
    println!("the plugin takes {each:.1} instructions to receive and send 8 bytes");
    assert!(
        each > CEILING / 2.0,
        "the profile missed the plugin, or the ceiling is stale"
    );
    assert!(each <= CEILING, "the ceiling is {CEILING}");
}

/// Those of one library, leaving out what it calls elsewhere.
fn own_instructions(profile: &str, library: &str) -> u64 {
    let (mut lines, mut is_inside, mut total) = (profile.lines(), false, 0);
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_inside = object.ends_with(library);
        } else if line.starts_with("calls=") {
            // The cost of the call, which its target counts too.
            lines.next();
        } else if is_inside && line.starts_with(|first: char| first.is_ascii_digit()) {
            let cost = line.split_whitespace().nth(1);
            total += cost.map_or(0, |cost| cost.parse::<u64>().unwrap());
        }
    }
    total
}
