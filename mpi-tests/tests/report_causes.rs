//! The report on jobs that are slow in different ways, are watched, or never end.

mod asking;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use asking::{answer, assert_line, figure, let_go, local, marked, printed, run};
use serde_json::Value;
use tagmq_mpi_tests::{Job, Running, compile, scratch_folder};

const SOURCE: &str = "c/slow.c";

fn start(job: Job, arguments: &[&str]) -> Running {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    job.start_program(PROGRAM.get_or_init(|| compile("slow", &[])), arguments)
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn report_of(job: Job, arguments: &[&str]) -> Value {
    let folder = scratch_folder();
    let path = folder.path().join("job.json");
    let outcome = start(job.set("report", path.to_str().unwrap()), arguments).finish();
    outcome.assert_succeeded().assert_never_says("tagmq");
    read(&path)
}

#[track_caller]
fn assert_summary(json: &Value, parts: &[&str]) {
    assert_line(json["summary"].as_str().unwrap(), SOURCE, parts);
}

#[track_caller]
fn site<'a>(json: &'a Value, mark: &str) -> &'a Value {
    let mut sites = json["sites"].as_array().unwrap().iter();
    sites
        .find(|it| it["location"] == marked(SOURCE, mark))
        .unwrap()
}

#[test]
fn the_first_sentence_names_the_true_cause() {
    let json = report_of(local(1), &["file", "30"]);
    assert_summary(&json, &["in file I/O", "MPI_File_write_at at ", "@write"]);
    assert_eq!(site(&json, "write")["bytes"], 30 * (16 << 20));

    let json = report_of(local(2), &["moving", "20"]);
    assert_summary(
        &json,
        &["the late rank keeps changing", "MPI_Allreduce at ", "@sum"],
    );
    assert_eq!(site(&json, "sum")["calls"], 40);
    assert!(
        json["command"]
            .as_str()
            .unwrap()
            .ends_with("slow moving 20")
    );
    assert_eq!(json["partial"], false);

    let core = json["ranks"][0]["cores"][0].to_string();
    let crowded = local(2).each_rank_inside(["taskset", "-c", &core]);
    let json = report_of(crowded, &["balanced", "20"]);
    assert_summary(&json, &[&format!("Ranks 0-1 share core {core} on ")]);
}

#[test]
fn windows_and_loops_of_tests_are_not_taken_for_computing() {
    for (way, field) in [("window", "window_seconds"), ("tests", "waiting_seconds")] {
        let json = report_of(local(2), &[way, "15"]);
        assert_summary(&json, &["Rank 1 holds the job up"]);
        let seconds = |field| json["ranks"][0][field].as_f64().unwrap();
        assert!(seconds(field) > 0.3, "{}", json["ranks"][0]);
    }
}

#[test]
fn a_job_with_no_settings_can_be_watched_again_and_again() {
    let mut job = start(local(2), &["exchange"]);
    let (pid, path) = (figure(&mut job, "pid"), job.folder().join("watched.json"));
    let text = answer(&[&pid]);
    assert!(text.starts_with("Running: "), "{text}");
    assert_line(&text, SOURCE, &["rank 0 waited for rank 1"]);
    assert_line(&text, SOURCE, &[&format!("tagmq report {pid}")]);
    sleep(Duration::from_secs(1));

    let asked = Instant::now();
    let text = printed(run(
        "report",
        &[&pid, "--seconds", "1", "-o", path.to_str().unwrap()],
    ));
    assert!(text.starts_with("Rank 1 holds the job up"), "{text}");
    assert_line(&text, SOURCE, &["MPI_Sendrecv", " B ", "@exchange"]);
    let json = read(&path);
    let calls = |mark| site(&json, mark)["calls"].as_u64().unwrap();
    assert!(calls("exchange").abs_diff(calls("sum")) <= 4, "{json}");
    assert!(
        site(&json, "exchange")["bytes"]
            .as_u64()
            .unwrap()
            .abs_diff(200 * calls("exchange"))
            <= 400
    );
    // Had the first watch not ended, this one would go back to its start.
    assert!(json["ranks"][1]["seconds"].as_f64() < Some(asked.elapsed().as_secs_f64()));
    assert_eq!(json["extent"], "watched");

    for wrong in [["--seconds", "0"], ["-o", "/no such folder/job.html"]] {
        assert!(!run("report", &[&pid, wrong[0], wrong[1]]).status.success());
    }
    let_go(&job);
    job.finish().assert_succeeded().assert_never_says("tagmq");
}

#[test]
fn a_job_that_aborts_leaves_its_own_partial_report_under_its_own_name() {
    let folder = scratch_folder();
    let path = folder.path().join("ann-4711.json");
    fs::write(&path, r#"{"summary":"last week's"}"#).unwrap();
    let job = local(2).env("USER", "ann").env("PBS_JOBID", "4711");
    let job = job.set("report", &format!("{}/%u-%j.json", folder.path().display()));
    let mut job = start(job, &["exchange"]);
    figure(&mut job, "pid");
    assert_eq!(read(&path)["partial"], true);
    let deadline = Instant::now() + Duration::from_secs(30);
    while read(&path)["ranks"].as_array().unwrap().len() < 2 {
        assert!(Instant::now() < deadline, "the report has no figures");
        sleep(Duration::from_millis(50));
    }
    fs::write(job.folder().join("stop"), "abort").unwrap();
    fs::rename(job.folder().join("stop"), job.folder().join("go")).unwrap();
    job.finish().assert_stopped();
    let json = read(&path);
    assert_eq!(
        (&json["partial"], &json["job"]),
        (&true.into(), &"4711".into())
    );
    assert_eq!(site(&json, "exchange")["call"], "MPI_Sendrecv");
}

#[test]
fn a_sites_name_that_cannot_be_written_stops_no_job() {
    let folder = scratch_folder();
    let file = folder.path().join("site.conf");
    fs::write(
        &file,
        "mtl_tagmq_report = /no/folder/job.html # for everybody\n",
    )
    .unwrap();
    let jobs = [
        local(2).set("report", "/no/folder/%u.html"),
        local(2).mca("mca_base_param_files", file.to_str().unwrap()),
    ];
    for job in jobs.map(|job| start(job, &["moving", "1"])) {
        let outcome = job.finish();
        let warnings = outcome.lines_with(&["/no/folder/", ".html: ", "goes on without a report"]);
        assert_eq!(warnings, 1, "{outcome}");
        outcome.assert_succeeded();
    }
}
