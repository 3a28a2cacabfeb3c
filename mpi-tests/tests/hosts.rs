//! Containers, limits, and hosts that are shared.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rstest::rstest;
use tagmq_mpi_tests::{Job, is_root, may_unshare, ranks_program, require, scratch_folder, tagmq};

/// Without this, Open MPI makes shared memory of its own, for windows.
fn local_job() -> Job {
    Job::local().mca("btl", "self")
}

#[test]
fn a_tiny_dev_shm_is_enough() {
    if may_unshare() {
        let job = local_job().ranks(8).private_dev_shm("256K");
        job.run(&["ring", "collectives"]).assert_passed_quietly();
    }
}

/// With `single_copy` on, a process id taken from another namespace would name the wrong memory.
#[rstest]
#[case::pid("--pid --fork --mount-proc", "true")]
#[case::pid_with_the_hosts_proc("--pid --fork", "true")]
#[case::mount("--mount", "mount -t tmpfs tmpfs /dev/shm")]
#[case::both("--pid --fork --mount-proc --ipc", "mount -t tmpfs tmpfs /dev/shm")]
fn ranks_in_their_own_namespaces(#[case] namespaces: &str, #[case] set_up: &str) {
    if may_unshare() {
        let job = local_job().privileged().set("single_copy", "on");
        let job = job.each_rank_inside(["unshare"].into_iter().chain(namespaces.split(' ')));
        let outcome = job.before_each_rank(set_up).run(&["ring", "send_modes"]);
        outcome.assert_passed_quietly();
    }
}

#[rstest]
#[case::from_the_start(&["copies_refused_from_the_start"], "on")]
#[case::from_the_start_by_default(&["copies_refused_from_the_start"], "auto")]
#[case::midway_on_one_rank(&["refuser=0", "copies_refused_midway"], "on")]
#[case::midway_on_the_other(&["refuser=1", "copies_refused_midway"], "on")]
fn refused_copies_lose_nothing(#[case] cases: &[&str], #[case] single_copy: &str) {
    let job = local_job().set("single_copy", single_copy);
    job.run(cases).assert_passed_quietly();
}

#[rstest]
#[case::open_files("--nofile=32", 12)]
#[case::locked_memory("--memlock=0", 2)]
#[case::address_space("--as=1000000000", 4)]
fn low_limits_are_enough(#[case] limit: &str, #[case] ranks: usize) {
    let job = local_job()
        .ranks(ranks)
        .each_rank_inside(["prlimit", limit]);
    job.run(&["ring", "all_to_all"]).assert_passed();
}

/// The limit covers anonymous shared memory too, and passing it raises a fatal signal.
#[test]
fn a_low_limit_on_file_size_works_or_is_named() {
    let outcome = local_job()
        .each_rank_inside(["prlimit", "--fsize=65536"])
        .run(&["ring"]);
    match outcome.succeeded() {
        true => outcome.assert_passed(),
        false => outcome
            .assert_stopped()
            .assert_says(&["tagmq", "ulimit -f"]),
    };
}

#[test]
fn unconnected_jobs_never_see_each_other() {
    let folder = scratch_folder();
    let over = folder.path().join("over");
    let until = format!("until={}", over.display());
    let job = local_job().mca("mpi_yield_when_idle", "1");
    let mut jobs =
        ["seed=1", "seed=2"].map(|seed| job.start(&[seed, &until, "talk_beside_another_job"]));
    for job in &mut jobs {
        let _ = job.wait_for("talking");
    }
    fs::write(over, "").unwrap();
    for job in jobs {
        job.finish().assert_passed();
    }
}

/// The job runs as one ordinary user. That user can open its memory, and a second one cannot.
#[test]
fn another_user_cannot_open_a_jobs_memory() {
    const OWNER: u32 = 65534;
    const STRANGER: u32 = 65533;
    if !require(is_root(), "root, to act as two users") {
        return;
    }
    // The build may lie where only root can read it.
    let home = scratch_folder();
    fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::chown(&home, Some(OWNER), None).unwrap();
    let [tagmq, ranks] = [tagmq(), ranks_program()].map(|program| {
        let copy = home.path().join(program.file_name().unwrap());
        fs::copy(program, &copy).unwrap();
        copy
    });
    let place = home.path().display();
    let job = local_job()
        .inside(as_user(OWNER))
        .launcher([tagmq, "run".into()]);
    let job = job.inside([
        "env".into(),
        format!("--chdir={place}"),
        format!("HOME={place}"),
        format!("TMPDIR={place}"),
    ]);
    let mut job = job.start_program(&ranks, &["wait_to_be_killed"]);
    let process = job.wait_for("waiting").figure("process");

    let (path, name) = memory_of(process);
    for (user, is_let_in) in [(OWNER, true), (STRANGER, false)] {
        let run = |words: [&str; 3]| {
            let visitor = local_job().inside(as_user(user));
            visitor.start_command(words).finish()
        };
        let through_proc = run(["wc", "-c", path.to_str().unwrap()]);
        assert_eq!(through_proc.succeeded(), is_let_in, "{through_proc}");
        let socket = format!("socket={name}");
        let by_socket = run([ranks.to_str().unwrap(), &socket, "ask_for_memory"]);
        assert_eq!(
            by_socket.figure("descriptors") > 0.0,
            is_let_in,
            "{by_socket}"
        );
    }
}

/// The descriptor of a rank's shared memory, and the name that it and its socket go by.
fn memory_of(process: f64) -> (PathBuf, String) {
    let named = |path: PathBuf| {
        let target = fs::read_link(&path).ok()?;
        let name = target.to_str()?.strip_prefix("/memfd:")?;
        Some((path, name.strip_suffix(" (deleted)")?.to_owned()))
    };
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    descriptors
        .flatten()
        .find_map(|entry| named(entry.path()))
        .unwrap()
}

fn as_user(id: u32) -> [String; 4] {
    [
        "setpriv".into(),
        format!("--reuid={id}"),
        format!("--regid={id}"),
        "--clear-groups".into(),
    ]
}
