use std::fs;
use std::path::Path;
use std::time::Duration;

use rstest::rstest;

use super::*;
use crate::diagnose::stack::{Call, Frame, Sources};

const SECOND: f64 = 1e9;

fn call(name: &str, line: u32) -> Call {
    Call {
        name: Some(name.into()),
        script: vec![Frame {
            file: "/home/solver.py".into(),
            line: Some(line),
            function: Some("step".into()),
        }],
        ..Call::default()
    }
}

/// Ten seconds, with 128 ranks on a host. In each of 100 steps a rank computes, and then spends the
/// rest in a halo exchange and `last`, of which `waiting` is the part that it waits.
fn snapshot(size: u32, computes: impl Fn(u32) -> f64, last: &str, waiting: f64) -> Snapshot {
    let calls = [call("MPI_Sendrecv", 13), call(last, 21)];
    let account = |rank: u32| {
        let mut recorder = Recorder::default();
        let in_mpi = ((10.0 - computes(rank)) * SECOND / 100.0) as u64;
        for end in (1..=100).map(|step| step * SECOND as u64 / 10) {
            let middle = end - in_mpi * 3 / 4;
            let parts = [
                (0, Activity::PointToPoint, end - in_mpi, middle),
                (1, Activity::Collective, middle, end),
            ];
            for (call, activity, start, end) in parts {
                let waiting = ((end - start) as f64 * waiting) as u64;
                let (entry, bytes) = (Entry::Other, 8);
                let span = Span {
                    call,
                    activity,
                    entry,
                    bytes,
                    start,
                    end,
                    waiting,
                };
                recorder.spent(span, &calls[call as usize]);
            }
        }
        recorder.waited((rank + 1) % size, in_mpi * 25);
        recorder.sent((rank + 1) % size, 3 << 20);
        (0..size).for_each(|peer| recorder.sent(peer, 8));
        let profile = Profile {
            rank,
            host: format!("node{}", rank / 128),
            seconds: 10.0,
            cores: vec![rank % 128],
            cpu_seconds: 9.9,
            ..Profile::default()
        };
        let transport = |peer| ["ofi", "shm"][usize::from(peer / 128 == rank / 128)];
        recorder.finish(profile, |id| &calls[id as usize], transport)
    };
    let job = Job {
        program: "solver".into(),
        time: 1_800_000_010,
        size,
        ..Job::default()
    };
    let accounts = (0..size).rev().map(account).collect();
    Snapshot { job, accounts }
}

fn whole(snapshot: Snapshot) -> Report {
    Report::new(snapshot, Extent::Whole, &mut Sources::default())
}

fn job(size: u32, computes: impl Fn(u32) -> f64) -> Report {
    whole(snapshot(size, computes, "MPI_Allreduce", 0.0))
}

#[test]
fn files_changing_stragglers_and_shared_cores_are_not_blamed_on_mpi() {
    let sentence = |snapshot| summary::sentence(&whole(snapshot));
    assert_eq!(
        sentence(snapshot(2, |_| 0.4, "MPI_File_write_all", 0.9)),
        "The ranks spend 72% of their time in file I/O, above all in MPI_File_write_all at solver.py:21."
    );
    let uneven = snapshot(4, |_| 5.0, "MPI_Allreduce", 0.9);
    assert_eq!(
        sentence(uneven.clone()),
        "The load is uneven, and the late rank keeps changing: the ranks spend 45% of their time \
         waiting for each other, above all in MPI_Allreduce at solver.py:21."
    );
    let noisy = snapshot(2, |it| 4.0 + 1.2 * f64::from(it), "MPI_Allreduce", 0.9);
    assert!(sentence(noisy).starts_with("The load is uneven"));
    let fixed = snapshot(2, |it| 2.0 + 7.0 * f64::from(it), "MPI_Allreduce", 0.9);
    assert!(sentence(fixed).starts_with("Rank 1 holds"));
    let far_apart = snapshot(2, |_| 0.1, "MPI_Allreduce", 0.9);
    assert!(sentence(far_apart).starts_with("The ranks spend 99% of their time in MPI"));
    let share = |cpu_seconds, queued_seconds| {
        let mut crowded = uneven.clone();
        for Account { profile, .. } in &mut crowded.accounts[..2] {
            (profile.cpu_seconds, profile.queued_seconds) = (cpu_seconds, queued_seconds);
            profile.cores = vec![7];
        }
        sentence(crowded)
    };
    let crowded = "Ranks 2-3 share core 7 on node0, so each gets only 50% of a processor.";
    assert_eq!([share(5.0, 4.0), share(5.0, 0.0)], [crowded; 2]);
    assert!(share(0.2, 6.0).starts_with("The load is uneven"));
    assert!(share(1.0, 0.2).starts_with("The load is uneven"));
}

#[test]
fn sites_and_timelines_add_up_to_the_ranks_time() {
    let report = whole(snapshot(4, |_| 6.0, "MPI_Allreduce", 0.5));
    let site = &report.sites[0];
    assert_eq!(site.title(), "MPI_Allreduce at solver.py:21");
    assert_eq!((site.cost.calls, site.cost.bytes), (400, 3200));
    assert_eq!((site.cost.seconds, site.cost.waiting_seconds), (12.0, 6.0));
    let timeline = &report.ranks[0].timeline;
    let lane = |lane: usize| timeline.steps.iter().map(|it| it[lane]).sum::<f32>();
    assert!((lane(0) - 2.0).abs() < 1e-3 && (lane(1) - 2.0).abs() < 1e-3);
    assert!((10.0..10.5).contains(&(timeline.step_seconds * timeline.steps.len() as f64)));
    assert_eq!(report.date, "2027-01-15T08:00:00Z");
}

#[derive(Default)]
struct Rank {
    is_watched: bool,
    written: usize,
    sent: Vec<Vec<u8>>,
}

impl Profiled for Rank {
    fn set_watched(&mut self, is_watched: bool) {
        self.is_watched = is_watched;
    }
    fn account(&mut self) -> Option<Account> {
        self.is_watched.then(Account::default)
    }
    fn job(&self) -> Job {
        Job::default()
    }
    fn send(&mut self, _: u32, note: Vec<u8>) {
        self.sent.push(note);
    }
    fn write(&mut self, _: Snapshot) {
        self.written += 1;
    }
}

#[test]
fn a_job_records_until_its_last_watcher_leaves_or_is_killed() {
    let at = Duration::from_secs;
    let (mut asked, mut other) = (Collector::new(0, 3), Collector::new(1, 3));
    let (mut first, mut second) = (Rank::default(), Rank::default());
    for (time, watcher, milliseconds) in [(0, 1, 60_000), (10, 2, 60_000), (20, 1, 0)] {
        asked.ask(
            at(time),
            Lease {
                watcher,
                milliseconds,
            },
            &mut first,
        );
        other.on_note(at(time), 0, &first.sent.pop().unwrap(), &mut second);
        other.advance(at(time), &mut second);
        asked.on_note(at(time), 1, &second.sent.pop().unwrap(), &mut first);
        // Rank 2 is stopped.
        asked.advance(at(time + 5), &mut first);
        assert_eq!(asked.take_answer().unwrap().accounts.len(), 2);
        assert!(first.is_watched && second.is_watched);
    }
    other.advance(at(70), &mut second);
    assert!(!second.is_watched && !other.is_active());
}

#[test]
fn partial_reports_grow_rare_but_stay_recent() {
    let (mut collector, mut rank) = (Collector::new(0, 1), Rank::default());
    collector.keep_report(Duration::ZERO);
    (0..3600).for_each(|time| collector.advance(Duration::from_secs(time), &mut rank));
    assert!((60..120).contains(&rank.written), "{}", rank.written);
}

#[test]
fn a_name_may_have_the_job_and_the_user() {
    let name = Destination::expand(Path::new("/%u/%j 100% %%j%"), "4%u", "ann");
    assert_eq!(name, Path::new("/ann/4%u 100% %j%"));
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
    assert!(page.contains("<tr><td>777<td>node6<td>9<td>99%<td>9 s<td>1 s"));
    // Nine tenths of the chart's height.
    assert_eq!(page.matches("v126.2h").count(), 1);
    assert!(page.contains("<td>shm<td>132,088<td>"));
}

#[test]
fn names_stay_text_and_the_page_loads_nothing() {
    let markup = "</title><script>&";
    let mut report = job(256, |rank| if rank < 128 { 9.0 } else { 4.0 });
    let site = &mut report.sites[0];
    (site.call, site.stack[0].file) = (markup.into(), markup.replace('/', ""));
    site.stack.push(site.stack[0].clone());
    [report.program, report.command, report.job] = [markup; 3].map(String::from);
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
    recorder.waited(2999, SECOND as u64);
    let account = recorder.finish(Profile::default(), |_| unreachable!(), |_| "ucx");
    let profile = &account.profile;
    let kept = Vec::from_iter(profile.peers.iter().map(|link| link.rank));
    assert_eq!((kept.len(), &kept[1022..]), (1024, &[2500, 2999][..]));
    assert_eq!(profile.transports["ucx"].messages, 3000);
    assert_eq!(profile.message_sizes, [(0, 2999), (8192, 1)].into());
    assert_eq!(Account::decode(&account.encode()), Some(account));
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
                .contains("cannot write the report")
        );
    }
}
