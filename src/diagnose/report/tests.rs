use std::fs;
use std::time::Duration;

use rstest::rstest;

use super::*;

/// Ten seconds of a halo exchange and a reduction, with 128 ranks on a host.
fn job(size: u32, computes: impl Fn(u32) -> f64) -> Report {
    let profile = |rank: u32| {
        let mut recorder = Recorder::default();
        let in_mpi = Duration::from_secs_f64(10.0 - computes(rank));
        recorder.spent(Activity::PointToPoint, in_mpi / 4);
        recorder.spent(Activity::Collective("MPI_Allreduce"), in_mpi * 3 / 4);
        recorder.waited((rank + 1) % size, in_mpi / 4);
        recorder.sent((rank + 1) % size, 3 << 20);
        (0..size).for_each(|peer| recorder.sent(peer, 8));
        let host = format!("node{}", rank / 128);
        let profile = Profile {
            rank,
            host,
            seconds: 10.0,
            ..Profile::default()
        };
        recorder.finish(profile, |peer| {
            if peer / 128 == rank / 128 {
                "shm"
            } else {
                "ofi"
            }
        })
    };
    Report::new("solver".into(), size, (0..size).map(profile).collect())
}

#[rstest]
#[case(4, |it| if it == 2 { 9.0 } else { 4.0 }, "Rank 2 holds the job up: it computes for 9 s, while the others spend 60% of their time in MPI.")]
#[case(2, |it| if it == 0 { 9.5 } else { 1.0 }, "Rank 0 holds the job up: it computes for 9.5 s, while rank 1 spends 90% of its time in MPI.")]
#[case(16, |it| if it % 7 == 1 { 9.0 } else { 4.0 }, "Ranks 1, 8 and 15 hold the job up")]
#[case(512, |it| if it / 128 == 1 { 9.0 } else { 7.0 }, "128 ranks, all on node1, hold the job up")]
#[case(8, |it| 6.0 + f64::from(it) / 10.0 - 0.35, "The ranks spend 40% of their time in MPI, and 75% of that in MPI_Allreduce.")]
#[case(32, |it| if it == 0 { 0.0 } else { 9.9 }, "MPI is not what takes the time: the ranks spend 4% of it there.")]
#[case(1, |_| 10.0, "MPI is not what takes the time")]
fn the_first_sentence_says_what_matters(
    #[case] size: u32,
    #[case] computes: fn(u32) -> f64,
    #[case] expected: &str,
) {
    let sentence = summary::sentence(&job(size, computes));
    assert!(sentence.starts_with(expected), "{sentence}");
}

#[test]
fn the_page_of_a_large_job_is_small_and_still_shows_one_slow_rank() {
    let page = page::render(&job(1024, |rank| if rank == 777 { 9.0 } else { 4.0 }));
    assert!(page.len() < 150_000, "{} bytes", page.len());
    assert!(page.contains("<tr><td>777<td>node6<td>9 s<td>250 ms<td>750 ms"));
    // Nine tenths of the chart's height.
    assert_eq!(page.matches("v153.2h").count(), 1);
    assert!(page.contains("<td>shm<td>132,088<td>"));
}

#[test]
fn names_stay_text_and_the_page_loads_nothing() {
    let markup = "</title><script>&";
    let mut report = job(256, |rank| if rank < 128 { 9.0 } else { 4.0 });
    report.program = markup.into();
    for rank in &mut report.ranks[..128] {
        rank.host = markup.into();
        rank.collective_seconds.insert(markup.into(), 0.1);
        rank.transports.entry(markup.into()).or_default();
    }
    let page = page::render(&report);
    assert!(page.contains("all on &lt;/title&gt;&lt;script&gt;&amp;, hold"));
    for unwanted in ["<script", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(unwanted), "{unwanted}");
    }
}

#[test]
fn missing_ranks_and_idle_ones_make_a_sound_page() {
    let idle = Profile {
        rank: 1,
        ..Profile::default()
    };
    for ranks in [vec![], vec![idle]] {
        let page = page::render(&Report {
            size: 3,
            ranks,
            ..Report::default()
        });
        assert!(page.contains("with no figures from"), "{page}");
        assert!(!page.contains("NaN") && !page.contains("inf"), "{page}");
    }
}

#[test]
fn a_rank_keeps_its_heaviest_links_and_its_exact_totals() {
    let mut recorder = Recorder::default();
    (0..3000).for_each(|rank| recorder.sent(rank, if rank == 2500 { 4097 } else { 0 }));
    recorder.waited(2999, Duration::from_secs(1));
    let profile = recorder.finish(Profile::default(), |_| "ucx");
    let kept = Vec::from_iter(profile.peers.iter().map(|link| link.rank));
    assert_eq!((kept.len(), &kept[1022..]), (1024, &[2500, 2999][..]));
    assert_eq!(profile.transports["ucx"].messages, 3000);
    assert_eq!(profile.message_sizes, [(0, 2999), (8192, 1)].into());
    assert_eq!(Profile::decode(&profile.encode()), Some(profile));
}

#[test]
fn the_files_name_chooses_the_format() {
    let folder = tempfile::tempdir().unwrap();
    let written = |name: &str| {
        let path = folder.path().join(name);
        Destination::check(&path)
            .unwrap()
            .write(&job(4, |_| 6.0))
            .unwrap();
        fs::read_to_string(path).unwrap()
    };
    assert!(written("job.html").starts_with("<!DOCTYPE html>"));
    let json: serde_json::Value = serde_json::from_str(&written("job.json")).unwrap();
    assert_eq!(json["format_version"], 1);
    assert_eq!(json["ranks"][3]["collective_seconds"]["MPI_Allreduce"], 3.0);
    assert_eq!(json["ranks"][3]["peers"][0]["bytes"], (3 << 20) + 8);
}

#[test]
fn checking_a_path_changes_nothing_and_refuses_a_bad_one() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
    fs::write(&old, "last week's").unwrap();
    assert!(Destination::check(&old).is_ok() && Destination::check(&new).is_ok());
    assert_eq!(fs::read_to_string(&old).unwrap(), "last week's");
    assert!(!new.exists());
    for bad in [folder.path(), &new.join("below")] {
        assert!(
            Destination::check(bad)
                .unwrap_err()
                .contains("set mtl_tagmq_report")
        );
    }
}
