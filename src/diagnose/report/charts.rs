//! The page's pictures, as SVG. Each colour is one path, which keeps them small at any size of job.

use super::merged::Report;
use super::profile::{Link, Profile};
use super::units;

/// The bands of the time chart, from the bottom up: a CSS class, a label and the seconds.
type Band = (&'static str, &'static str, fn(&Profile) -> f64);
pub const BANDS: [Band; 6] = [
    ("own", "Outside MPI", Profile::outside_mpi),
    ("wait", "Waiting", |it| it.waiting_seconds),
    ("move", "Moving data", Profile::moving_data),
    ("file", "File I/O", |it| it.file_seconds),
    ("window", "Windows", |it| it.window_seconds),
    ("end", "MPI_Finalize", |it| it.finalize_seconds),
];

/// The plot of both time charts: its left, top, width and height.
const PLOT: (f64, f64, f64, f64) = (44.0, 8.0, 840.0, 140.0);
const MOST_COLUMNS: usize = 256;
const MOST_CELLS: usize = 64;
const SHADES: usize = 6;

/// How many ranks share a column of the time chart.
pub fn ranks_per_column(report: &Report) -> usize {
    (report.size as usize).div_ceil(MOST_COLUMNS).max(1)
}

/// How many ranks share a row, or a column, of a matrix.
pub fn ranks_per_cell(report: &Report) -> usize {
    (report.size as usize).div_ceil(MOST_CELLS).max(1)
}

/// A column for each rank. Of several, it shows the one that computes most, which a mean would hide.
pub fn time(report: &Report) -> String {
    let (left, top, width, height) = PLOT;
    let group = ranks_per_column(report);
    let step = width / (report.size as usize).div_ceil(group).max(1) as f64;
    let bar = if step > 8.0 {
        (step * 0.8).min(90.0)
    } else {
        step
    };
    let column = |it: &Profile| it.rank as usize / group;
    let mut paths = BANDS.map(|_| String::new());
    for ranks in report
        .ranks
        .chunk_by(|left, right| column(left) == column(right))
    {
        let busiest = ranks
            .iter()
            .max_by(|a, b| a.outside_mpi().total_cmp(&b.outside_mpi()));
        let rank = busiest.unwrap_or(&ranks[0]);
        let x = left + step * column(rank) as f64 + (step - bar) / 2.0;
        let whole = rank.seconds.max(rank.in_mpi());
        stack(
            &mut paths,
            x,
            bar,
            BANDS.map(|(.., seconds)| seconds(rank) / whole),
        );
    }
    let mut body = plot(&paths);
    for rank in ticks(report, 16) {
        let x = left + step * ((rank / group) as f64 + 0.5);
        body += &label(x, top + height + 16.0, "middle", &rank.to_string());
    }
    body += &label(left + width / 2.0, top + height + 34.0, "middle", "rank");
    picture(900, 188, "Each rank's time, inside and outside MPI", &body)
}

/// The mean rank's time, step by step.
pub fn timeline(report: &Report) -> String {
    let ((left, top, width, height), seconds) = (PLOT, report.seconds().max(1e-6));
    let steps = report.ranks.iter().map(|it| it.timeline.step_seconds);
    let step = steps.fold(seconds / 64.0, f64::max);
    let mut sums = vec![[0.0; 6]; (seconds / step).ceil() as usize];
    for rank in &report.ranks {
        for (at, lanes) in rank.timeline.steps.iter().enumerate() {
            let middle = (at as f64 + 0.5) * rank.timeline.step_seconds;
            if let Some(sum) = sums.get_mut((middle / step) as usize) {
                (sum[1..].iter_mut().zip(lanes)).for_each(|(sum, &it)| *sum += f64::from(it));
            }
        }
    }
    let mut paths = BANDS.map(|_| String::new());
    for (at, mut sum) in sums.into_iter().enumerate() {
        let (start, end) = (at as f64 * step, seconds.min((at + 1) as f64 * step));
        let in_finalize = |it: &Profile| {
            (end.min(it.seconds) - start.max(it.seconds - it.finalize_seconds)).max(0.0)
        };
        sum[5] = report.ranks.iter().map(in_finalize).sum();
        let in_mpi: f64 = sum.iter().sum();
        let whole = in_mpi.max((end - start) * report.ranks.len() as f64);
        sum[0] = whole - in_mpi;
        let (x, wide) = (
            left + width * start / seconds,
            width * (end - start) / seconds,
        );
        stack(&mut paths, x, wide + 0.2, sum.map(|it| it / whole));
    }
    let mut body = plot(&paths);
    for (quarter, anchor) in (1..).zip(["middle", "middle", "middle", "end"]) {
        let part = f64::from(quarter) / 4.0;
        let (x, text) = (left + width * part, units::time(seconds * part));
        body += &label(x, top + height + 16.0, anchor, &text);
    }
    picture(900, 170, "The ranks' time as the job went on", &body)
}

/// Adds one column, with a part of the plot's height for each band.
fn stack(paths: &mut [String; 6], x: f64, wide: f64, parts: [f64; 6]) {
    let (_, top, _, height) = PLOT;
    let mut y = top + height;
    for (path, tall) in paths.iter_mut().zip(parts.map(|it| it * height)) {
        if tall >= 0.05 {
            y -= tall;
            // Bands overlap a little, or rounding would leave gaps.
            let tall = tall + 0.2;
            *path += &format!("M{x:.2} {y:.1}h{wide:.2}v{tall:.1}h-{wide:.2}z");
        }
    }
}

/// The bands, with their scale.
fn plot(paths: &[String; 6]) -> String {
    let ((left, top, _, height), mut body) = (PLOT, String::new());
    for (path, (class, ..)) in paths.iter().zip(BANDS) {
        body += &format!(r#"<path class="{class}" d="{path}"/>"#);
    }
    for percent in [0, 50, 100] {
        let y = top + height * f64::from(100 - percent) / 100.0;
        body += &label(left - 6.0, y + 4.0, "end", &format!("{percent}%"));
    }
    body
}

/// A row for each rank and a column for each of its peers, with a key to the shades.
pub fn matrix(
    report: &Report,
    [rows, columns]: [&str; 2],
    figure: fn(&Link) -> f64,
    unit: fn(f64) -> String,
) -> String {
    let (left, top, side) = (58.0, 40.0, 320.0);
    let group = ranks_per_cell(report);
    let cells = (report.size as usize).div_ceil(group).max(1);
    let mut sums = vec![0.0; cells * cells];
    for (rank, link) in report
        .links()
        .filter(|(rank, it)| it.rank.max(*rank) < report.size)
    {
        sums[rank as usize / group * cells + link.rank as usize / group] += figure(link);
    }
    let most = sums.iter().copied().fold(0.0, f64::max);
    let mut paths = [const { String::new() }; SHADES];
    for (at, sum) in sums.iter().enumerate().filter(|(_, sum)| **sum > 0.0) {
        // Each shade stands for half as much as the one before.
        let shade = ((most / sum).log2() as usize).min(SHADES - 1);
        paths[shade] += &format!("M{} {}h1v1h-1z", at % cells, at / cells);
    }
    let step = side / cells as f64;
    let mut body = format!(
        r#"<g transform="translate({left} {top}) scale({step})"><path class="none" d="M0 0h{cells}v{cells}H0z"/>"#
    );
    for (shade, path) in paths.iter().enumerate() {
        body += &format!(r#"<path class="s{shade}" d="{path}"/>"#);
    }
    body += "</g>";
    for rank in ticks(report, 8) {
        let (at, rank) = (step * ((rank / group) as f64 + 0.5), rank.to_string());
        body += &label(left + at, top - 6.0, "middle", &rank);
        body += &label(left - 6.0, top + at + 4.0, "end", &rank);
    }
    body += &label(left + side / 2.0, 14.0, "middle", columns);
    let turned = label(-top - side / 2.0, 14.0, "middle", rows);
    body += &format!(r#"<g transform="rotate(-90)">{turned}</g>"#);
    for shade in (0..SHADES).filter(|_| most > 0.0) {
        let x = left + side - 60.0 * (shade + 1) as f64;
        body += &format!(r#"<path class="s{shade}" d="M{x} 370h60v8h-60z"/>"#);
        body += &label(
            x + 60.0,
            393.0,
            "end",
            &unit(most / 2_f64.powi(shade as i32)),
        );
    }
    picture(390, 400, &format!("A matrix of {rows} by {columns}"), &body)
}

/// A bar for a row of a table.
pub fn bar(part: f64, whole: f64) -> String {
    let long = if whole > 0.0 {
        100.0 * part / whole
    } else {
        0.0
    };
    format!(
        r#"<svg class="bar" viewBox="0 0 100 10" aria-hidden="true"><path class="move" d="M0 0h{long:.1}v10H0z"/></svg>"#
    )
}

fn ticks(report: &Report, most: usize) -> impl Iterator<Item = usize> {
    let size = report.size as usize;
    (0..size).step_by(size.div_ceil(most).next_power_of_two())
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{text}</text>"#)
}

fn picture(width: u32, height: u32, title: &str, body: &str) -> String {
    format!(r#"<svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">{body}</svg>"#)
}
