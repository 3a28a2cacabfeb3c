//! The `report` setting, on a job in which rank 2 is always late.

use std::fs;
use std::path::Path;

use rstest::rstest;
use serde_json::Value;
use tagmq_mpi_tests::{Job, Outcome, Route, scratch_folder, succeeds};

/// Runs `c/uneven.c` on four ranks, under a name that is markup.
fn run(job: Job, folder: &Path, arguments: &[&str]) -> Outcome {
    let program = folder.join("<b>uneven").display().to_string();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/uneven.c");
    assert!(succeeds(["mpicc", source, "-o", &program]));
    let job = job
        .ranks(4)
        .options(["--wdir".as_ref(), folder.as_os_str()]);
    job.start_program(program, arguments).finish()
}

#[rstest]
#[case::one_host(Route::Shm, "1", "shm")]
#[case::two_hosts(Route::TwoHosts, "1", "ofi")]
#[case::below_pml_cm(Route::Shm, "0", "shm")]
fn the_late_rank_is_found(#[case] route: Route, #[case] shortcut: &str, #[case] transport: &str) {
    let Some(job) = Job::on(route) else { return };
    let folder = scratch_folder();
    let job = job.set("report", "Job.json").set("shortcut", shortcut);
    let outcome = run(job, folder.path(), &["3"]);
    assert_eq!(outcome.assert_succeeded().output(), "");
    let text = fs::read_to_string(folder.path().join("Job.json")).unwrap();
    let json: Value = serde_json::from_str(&text).unwrap();
    assert!(
        text.starts_with(r#"{"format_version":1,"summary":"Rank 2 holds the job up"#),
        "{text}"
    );

    let is_counted = |seconds: &Value| seconds.as_f64() > Some(0.0);
    let peers = |rank: usize| json["ranks"][rank]["peers"].as_array().unwrap().iter();
    let link = |rank, peer: usize| peers(rank).find(|it| it["rank"] == peer).expect(&text);
    for rank in [0, 1, 3] {
        let own = &json["ranks"][rank];
        assert!(is_counted(&link(rank, 2)["waited_seconds"]), "{text}");
        assert!(link(2, rank)["bytes"].as_u64() >= Some(1000), "{text}");
        assert!(is_counted(&own["point_to_point_seconds"]), "{text}");
        assert!(is_counted(&own["finalize_seconds"]), "{text}");
        for call in ["MPI_Scan", "nonblocking and neighbourhood collectives"] {
            assert!(is_counted(&own["collective_seconds"][call]), "{text}");
        }
        assert!(
            own["transports"][transport]["messages"].as_u64() > Some(0),
            "{text}"
        );
    }
    assert!(
        is_counted(&json["ranks"][0]["collective_seconds"]["MPI_Allreduce"]),
        "{text}"
    );
    assert_eq!(json["ranks"][2]["message_sizes"]["1024"], 3, "{text}");
    if shortcut == "1" {
        assert_eq!(json["ranks"][1]["message_sizes"]["131072"], 10, "{text}");
        assert_eq!(link(1, 2)["bytes"].as_u64().unwrap() / 1000, 1000, "{text}");
    }
}

#[test]
fn the_page_is_written_after_the_programs_own_tidying() {
    let folder = scratch_folder();
    run(
        Job::local().set("report", "job.html"),
        folder.path(),
        &["0", "tidy"],
    )
    .assert_succeeded();
    let page = fs::read_to_string(folder.path().join("job.html")).unwrap();
    for part in [
        "&lt;b&gt;uneven: 4 ranks on 1 host",
        "<svg",
        "<td>MPI_Barrier",
    ] {
        assert!(page.contains(part), "no {part} in {page}");
    }
}

#[rstest]
#[case::not_on_rank_0(0, None)]
#[case::not_on_rank_3(3, Some("with no figures from 1 rank"))]
fn no_rank_waits_for_one_without_the_setting(#[case] rank: u32, #[case] said: Option<&str>) {
    let folder = scratch_folder();
    let line = format!("[ $RANK = {rank} ] || export OMPI_MCA_mtl_tagmq_report=job.html");
    run(Job::local().before_each_rank(&line), folder.path(), &["0"]).assert_succeeded();
    let page = fs::read_to_string(folder.path().join("job.html")).ok();
    assert_eq!(
        page.map(|it| it.contains(said.unwrap_or_default())),
        said.map(|_| true)
    );
}

#[test]
fn a_file_that_cannot_be_written_stops_the_job_at_its_start() {
    let outcome = Job::local()
        .set("report", "/no such folder/job.html")
        .run(&["send_modes"]);
    outcome.assert_stopped().assert_never_says("cases passed");
    outcome.assert_says(&[
        "tagmq: ",
        "/no such folder/job.html",
        "set mtl_tagmq_report",
    ]);
}
