//! The report in a few lines, for the `tagmq` program to print.

use super::merged::Report;
use super::summary::{NOTABLE, caveat, sentence};
use super::units::{bytes, count, share};
use crate::diagnose::why::shorten;

const SITES_SHOWN: usize = 5;
const PAIRS_SHOWN: usize = 4;
const LONGEST_TEXT: usize = 300;

/// The first sentence, and the calls that take the most time.
pub fn overview(report: &Report) -> String {
    let whole = report.mean(|it| it.seconds);
    let mut text = format!("{}\n", shorten(&sentence(report), LONGEST_TEXT));
    text.extend(caveat(report).map(|it| it + "\n"));
    if !report.sites.is_empty() {
        text += &line(
            ["time", "waiting", "calls", "mean size"].map(String::from),
            "",
        );
    }
    for site in report.sites.iter().take(SITES_SHOWN) {
        let cost = &site.cost;
        let figures = [
            share(report.per_rank(cost.seconds), whole),
            share(report.per_rank(cost.waiting_seconds), whole),
            count(cost.calls),
            cost.mean_bytes().map(bytes).unwrap_or_default(),
        ];
        let stack = site
            .stack
            .iter()
            .map(|frame| shorten(&frame.to_string(), 80));
        let stack = Vec::from_iter(stack).join(", from ");
        text += &line(figures, &format!("{}  {stack}", shorten(&site.call, 40)));
    }
    text
}

/// Who has been waiting for whom, or nothing if no rank has for long.
pub fn waits(report: &Report) -> String {
    let links = report.heaviest_links(|it| it.waited_seconds);
    let links = links
        .iter()
        .filter(|(_, it)| it.waited_seconds > NOTABLE * report.seconds());
    let lines = links.take(PAIRS_SHOWN).map(|(rank, link)| {
        let part = share(link.waited_seconds.min(report.seconds()), report.seconds());
        format!(
            "  rank {rank} waited for rank {}, {part} of the time\n",
            link.rank
        )
    });
    lines.collect()
}

fn line([time, waiting, calls, size]: [String; 4], rest: &str) -> String {
    let line = format!("  {time:>8}  {waiting:>8}  {calls:>10}  {size:>9}  {rest}");
    format!("{}\n", line.trim_end())
}
