//! `tagmq why` leads to the user's own lines in C++ and Python, and looking harms no job.

mod asking;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use asking::{
    aborted, assert_line, assert_state, await_state, figure, let_go, local, marked, printed, run,
    source,
};
use tagmq_mpi_tests::{
    Job, compile, has_conda, is_root, require, rig, scratch_folder, succeeds, tagmq,
};

const SCRIPT: &str = "python/hang.py";
const UNUSUAL: &str = "c/unusual_waits.c";
const WRAPPED: &str = "c/wrapped.cpp";

fn aborting(ranks: usize) -> Job {
    local(ranks).set("on_deadlock", "abort")
}

#[test]
fn python_hangs_are_proved_with_the_scripts_own_lines() {
    let has_debians = succeeds(["/usr/bin/python3", "-c", "import mpi4py, numpy"]);
    let wheel = rig("in-wheel").display().to_string();
    let has_pips = succeeds([&wheel, "python", "-c", "import mpi4py"]);
    let start = |job: Job, python, case| job.start_program(python, &[&source(SCRIPT), case]);
    let mut raising = Vec::new();
    if require(has_pips, "python3-venv, and PyPI") {
        raising.push(start(aborting(2).inside([&wheel]), "python", "échoue"));
    }
    if require(has_debians, "python3-mpi4py and python3-numpy") {
        let python = "/usr/bin/python3";
        raising.push(start(aborting(2), python, "échoue"));
        let pooled = aborting(2).env("OPENBLAS_NUM_THREADS", "2");
        let receiving = start(pooled, python, "receive_first");
        let mut threaded = start(aborting(2), python, "another_thread");
        let text = await_state(&mut threaded, "Waiting, and probably stuck");
        assert_line(&text, SCRIPT, &["rank 0", "@another_thread"]);
        let text = aborted(receiving);
        assert!(text.contains("Deadlock: ranks 0 and 1 wait"), "{text}");
        assert_line(
            &text,
            SCRIPT,
            &["from 1, tag 7", "@receive_first", " in receive_first"],
        );
        assert_line(&text, SCRIPT, &["called from", "@module", " in <module>"]);
        let_go(&threaded);
        threaded
            .finish()
            .assert_succeeded()
            .assert_never_says("tagmq");
    }
    for job in raising {
        let text = aborted(job);
        assert_line(&text, SCRIPT, &["rank 0", "@allreduce", " in échoue"]);
        assert_line(
            &text,
            SCRIPT,
            &["rank 1", "MPI_Finalize", "at Python's exit"],
        );
        assert!(text.contains("look for a traceback"), "{text}");
    }
}

#[test]
fn wrappers_are_seen_through_wherever_the_debug_information_is() {
    let folder = scratch_folder();
    let script = r#"mpicxx -g -O2 "$0" -o plain
        objcopy --compress-debug-sections=zlib plain zlib
        objcopy --compress-debug-sections=zstd plain zstd || cp zlib zstd
        objcopy --only-keep-debug --compress-debug-sections plain apart.debug
        objcopy --strip-all --add-gnu-debuglink=apart.debug plain apart
        objcopy --strip-debug plain bare"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, &source(WRAPPED)]);
    printed(shell.current_dir(&folder).output().unwrap());
    let jobs = ["zlib", "zstd", "apart", "bare"]
        .map(|name| aborting(4).start_program(folder.path().join(name), &[]));
    let [debugged @ .., bare] = jobs.map(aborted);
    let stack = [
        ("fetch", "grid::Halo<double>::fetch"),
        ("edge", "edge"),
        ("step", "grid::step"),
        ("main", "main"),
    ];
    for text in debugged {
        let lines = text.lines().skip_while(|line| !line.contains("ranks 0,2 "));
        let lines = Vec::from_iter(lines.take(stack.len()));
        for (at, (mark, function)) in stack.into_iter().enumerate() {
            let due = format!("{} in {function}", marked(WRAPPED, mark));
            assert!(
                lines.get(at).is_some_and(|it| it.ends_with(&due)),
                "{due}\n{text}"
            );
        }
        assert_line(&text, WRAPPED, &["rank 3", "grid::Halo<float>::fetch"]);
    }
    assert_line(&bare, WRAPPED, &["called from", "grid::step in bare"]);
}

#[test]
fn asking_harms_no_wait_and_only_idle_pools_allow_a_proof() {
    let program = compile("unusual_waits", &["-fopenmp"]);
    let library = compile("unusual_waits", &["-shared", "-fPIC", "-DLIBRARY"]);
    let start = |case| aborting(2).start_program(&program, &[case, library.to_str().unwrap()]);
    let idle_pool = start("idle_pool");
    let late = "Waiting: rank 0 waits for rank 1, which is outside MPI.";
    let mut jobs = vec![
        (start("coroutine"), late),
        (start("loader_lock"), late),
        (start("working_pool"), "Waiting, and probably stuck"),
    ];
    let folder = scratch_folder();
    if has_conda("ompi5") {
        let (conda, program) = (rig("in-conda"), folder.path().join("session"));
        let mut mpicc = Command::new(&conda);
        mpicc.args(["ompi5", "mpicc", "-g", "-fopenmp", &source(UNUSUAL), "-o"]);
        printed(mpicc.arg(&program).output().unwrap());
        let job = aborting(2).inside([conda]).inside(["ompi5"]);
        let stuck = "Waiting, and probably stuck: rank 1 waits for rank 0";
        jobs.push((job.start_program(program, &["session"]), stuck));
    }
    for (job, state) in &mut jobs {
        assert_line(&await_state(job, state), UNUSUAL, &["MPI_Recv", "@take"]);
    }
    let deadlock = "Deadlock: ranks 0 and 1 wait for each other";
    assert_line(&aborted(idle_pool), UNUSUAL, &[deadlock]);
    for (mut job, state) in jobs {
        let pid = figure(&mut job, "pid");
        assert_state(&mut job, state);
        printed(run("report", &[&pid, "--seconds", "0.1"]));
        let_go(&job);
        job.finish().assert_succeeded().assert_never_says("tagmq");
    }
}

#[test]
fn root_may_ask_any_job_by_its_pid_and_others_only_their_own() {
    if !require(is_root(), "root, to act as other users") {
        return;
    }
    // The other users may not be able to reach the build's folder.
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let [ours, program, home] = ["tagmq", "slow", "home"].map(|it| folder.path().join(it));
    fs::copy(tagmq(), &ours).unwrap();
    fs::copy(compile("slow", &[]), &program).unwrap();
    fs::create_dir(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(54321), None).unwrap();
    let user = |id| ["setpriv", "--clear-groups", "--reuid", id, "--regid", id];
    let job = local(2)
        .inside(user("54321"))
        .inside(["env", "-C"])
        .inside([&home]);
    let scratch =
        ["TMPDIR", "OMPI_MCA_orte_tmpdir_base"].map(|it| format!("{it}={}", home.display()));
    let job = job.inside(scratch);
    let job = ["HOME", "XDG_CACHE_HOME"]
        .iter()
        .fold(job, |job, it| job.env(it, &home));
    let job = job.launcher([ours.as_os_str(), "run".as_ref()]);
    let mut job = job.start_program(program, &["exchange"]);
    let pid = figure(&mut job, "pid");

    let file = folder.path().join("for root.json");
    let text = printed(run(
        "report",
        &[&pid, "--seconds", "0.5", "-o", file.to_str().unwrap()],
    ));
    assert_line(&text, "c/slow.c", &["MPI_Sendrecv", "@exchange"]);
    assert!(file.exists());
    let listed = run("why", &["--json"]);
    assert!(
        !format!("{listed:?}").contains(&format!("why {pid} ")),
        "{listed:?}"
    );
    assert!(!String::from_utf8_lossy(&listed.stdout).contains(&format!(r#""pid":{pid},"#)));
    let [setpriv, options @ ..] = user("54322");
    let stranger = Command::new(setpriv)
        .args(options)
        .arg(&ours)
        .args(["why", &pid])
        .output();
    let refusal = String::from_utf8(stranger.unwrap().stderr).unwrap();
    assert!(
        refusal.contains("no rank or launcher of a tagmq job of yours"),
        "{refusal}"
    );
}
