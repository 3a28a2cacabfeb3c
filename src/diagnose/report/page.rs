//! The report as one HTML page, which has no script and loads nothing.

use std::collections::{BTreeMap, BTreeSet};

use html_escape::encode_text;

use super::charts::{self, BANDS};
use super::merged::{Extent, Report};
use super::profile::{Link, Profile, Volume};
use super::summary;
use super::units::{bytes, count, counted, ranges, share, time};
use crate::diagnose::why::shorten;

const MOST_RANKS: usize = 8;
const MOST_PAIRS: usize = 5;
const MOST_SITES: usize = 8;

pub fn render(report: &Report) -> String {
    let program = encode_text(&report.program);
    let hosts = BTreeSet::from_iter(report.ranks.iter().map(|it| &it.host));
    let missing = match (report.size as usize).saturating_sub(report.ranks.len()) {
        0 => String::new(),
        missing => format!(", with no figures from {}", counted(missing, "rank")),
    };
    let notice = match report.extent {
        Extent::Whole => "",
        Extent::Partial => {
            "<p class=\"notice\">This report is partial. The job was still running when it was \
             written, and may since have been killed or aborted.</p>"
        }
        Extent::Watched => {
            "<p class=\"notice\">This report is partial. It covers only the time for which the \
             job was watched.</p>"
        }
    };
    format!(
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{program}: tagmq report</title>
<style>{style}</style></head><body>
{notice}<h1>{sentence}</h1>{caveat}
<p>{program}: {ranks} on {hosts}, for {seconds}{missing}. Job {job}, from {date}.</p>
<p><code>{command}</code></p>
{sites}
{times}
<div class="pair"><section>{waits}</section><section>{traffic}</section></div>
<div class="pair"><section>{calls}{transports}</section><section>{sizes}</section></div>
<p>Made by tagmq {version}. Waiting is the time in which nothing could move until another rank
acted. The traffic of collectives and windows may not be counted as messages.</p>
</body></html>"#,
        style = include_str!("page.css"),
        sentence = encode_text(&summary::sentence(report)),
        ranks = counted(report.size as usize, "rank"),
        hosts = counted(hosts.len(), "host"),
        seconds = time(report.seconds()),
        caveat = summary::caveat(report)
            .map_or(String::new(), |it| format!(r#"<p class="notice">{it}</p>"#)),
        job = encode_text(&report.job),
        date = report.date.replace('T', " ").replace('Z', " UTC"),
        command = encode_text(&shorten(&report.command, 1000)),
        sites = sites(report),
        times = times(report),
        waits = waits(report),
        traffic = traffic(report),
        calls = calls(report),
        transports = transports(report),
        sizes = sizes(report),
        version = env!("CARGO_PKG_VERSION"),
    )
}

fn sites(report: &Report) -> String {
    let whole = report.mean(|it| it.seconds);
    let rows = report.sites.iter().take(MOST_SITES).map(|site| {
        let frames = site.stack.iter().map(|it| shorten(&it.to_string(), 120));
        let mut frames = frames.map(|it| encode_text(&it).into_owned());
        let first = frames.next().unwrap_or_default();
        let callers = String::from_iter(frames.map(|it| format!("<small>from {it}</small>")));
        vec![
            format!(
                "<div class=\"call\"><b>{}</b> {first}{callers}</div>",
                encode_text(&site.call)
            ),
            count(site.cost.calls),
            site.cost.mean_bytes().map(bytes).unwrap_or_default(),
            time(report.per_rank(site.cost.seconds)),
            time(report.per_rank(site.cost.waiting_seconds)),
            share(report.per_rank(site.cost.seconds), whole),
        ]
    });
    let heads = [
        "Call",
        "Calls",
        "Mean size",
        "Per rank",
        "Waiting",
        "Of the job",
    ];
    format!(
        "<h2>The calls that take the time</h2>{}",
        table(&heads, rows)
    )
}

fn times(report: &Report) -> String {
    let is_used = |seconds: fn(&Profile) -> f64| report.ranks.iter().any(|it| seconds(it) > 0.0);
    let bands = Vec::from_iter(BANDS.into_iter().filter(|band| is_used(band.2)));
    let key = String::from_iter(bands.iter().map(|(class, label, _)| {
        let patch = format!(r#"<path class="{class}" d="M0 0h1v1H0z"/>"#);
        format!(r#"<span><svg class="key" viewBox="0 0 1 1">{patch}</svg>{label}</span> "#)
    }));
    let mut ranks = Vec::from_iter(&report.ranks);
    let mut note = String::new();
    if let group @ 2.. = charts::ranks_per_column(report) {
        note += &format!("Of every {group} ranks, the chart shows the one that computes most. ");
    }
    if ranks.len() > MOST_RANKS {
        ranks.sort_by(|left, right| right.outside_mpi().total_cmp(&left.outside_mpi()));
        ranks.drain(MOST_RANKS - 2..ranks.len() - 2);
        note += "The table has the six that compute most, and the two that compute least.";
    }
    let rows = ranks.iter().map(|rank| {
        let text = |text: &str, longest| encode_text(&shorten(text, longest)).into_owned();
        let mut cells = vec![
            rank.rank.to_string(),
            text(&rank.host, 20),
            text(&ranges(&rank.cores), 16),
            share(rank.cpu_seconds, rank.seconds),
        ];
        cells.extend(bands.iter().map(|(.., seconds)| time(seconds(rank))));
        cells
    });
    let heads = ["Rank", "Host", "Cores", "Processor"].into_iter();
    let heads = Vec::from_iter(heads.chain(bands.iter().map(|it| it.1)));
    let (chart, table, timeline) = (
        charts::time(report),
        table(&heads, rows),
        charts::timeline(report),
    );
    format!(
        "<h2>Where each rank's time went</h2><p>{key}</p>{chart}<p>{note}</p>{table}\n\
         <h2>As the job went on</h2><p>{key}</p>{timeline}"
    )
}

fn waits(report: &Report) -> String {
    let heads = ["Rank", "Waited for", "Time"];
    let pairs = pairs(
        report,
        ["waiting rank", "waited for"],
        &heads,
        |it| it.waited_seconds,
        time,
    );
    format!("<h2>Who waited for whom</h2>{pairs}")
}

fn traffic(report: &Report) -> String {
    let heads = ["Sender", "Receiver", "Sent"];
    let pairs = pairs(
        report,
        ["sender", "receiver"],
        &heads,
        |it| it.bytes as f64,
        bytes,
    );
    format!("<h2>Who sent how much to whom</h2>{pairs}")
}

/// A matrix, and a table of its largest entries.
fn pairs(
    report: &Report,
    axes: [&str; 2],
    heads: &[&str],
    figure: fn(&Link) -> f64,
    unit: fn(f64) -> String,
) -> String {
    let links = report.heaviest_links(figure);
    let rows = links.iter().take(MOST_PAIRS);
    let rows = rows.map(|(rank, it)| vec![rank.to_string(), it.rank.to_string(), unit(figure(it))]);
    let note = match charts::ranks_per_cell(report) {
        1 => String::new(),
        group => format!("<p>Each cell adds up {group} by {group} ranks.</p>"),
    };
    charts::matrix(report, axes, figure, unit) + &note + &table(heads, rows)
}

fn calls(report: &Report) -> String {
    let whole = report.mean(|it| it.seconds);
    let rows = report.calls().into_iter();
    let rows = rows.map(|(name, it)| vec![encode_text(name).into(), time(it), share(it, whole)]);
    format!(
        "<h2>Time in MPI</h2>{}",
        table(&["In", "Mean per rank", "Of the job"], rows)
    )
}

fn transports(report: &Report) -> String {
    let mut sums = BTreeMap::<&str, Volume>::new();
    for (name, volume) in report.ranks.iter().flat_map(|it| &it.transports) {
        sums.entry(name)
            .or_default()
            .add(volume.messages, volume.bytes);
    }
    let rows = sums.into_iter().map(|(name, sum)| {
        vec![
            encode_text(name).into(),
            count(sum.messages),
            bytes(sum.bytes as f64),
        ]
    });
    format!(
        "<h2>Transports</h2>{}",
        table(&["Transport", "Messages", "Sent"], rows)
    )
}

fn sizes(report: &Report) -> String {
    let mut sums = BTreeMap::<u64, u64>::new();
    for (&size, &messages) in report.ranks.iter().flat_map(|it| &it.message_sizes) {
        let sum = sums.entry(size).or_default();
        *sum = sum.saturating_add(messages);
    }
    let most = sums.values().copied().max().unwrap_or(0) as f64;
    let rows = sums.into_iter();
    let rows =
        rows.map(|(size, it)| vec![bytes(size as f64), count(it), charts::bar(it as f64, most)]);
    format!(
        "<h2>Message sizes</h2>{}",
        table(&["Up to", "Messages", ""], rows)
    )
}

/// The cells are HTML.
fn table(heads: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows = String::from_iter(rows.map(|row| format!("<tr><td>{}\n", row.join("<td>"))));
    match rows.is_empty() {
        true => "<p>None.</p>".into(),
        false => format!(
            "<div class=\"wide\"><table><tr><th>{}\n{rows}</table></div>",
            heads.join("<th>")
        ),
    }
}
