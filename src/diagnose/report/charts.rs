//! The page's pictures, as SVG. Each colour is one path, which keeps them small at any size of job.

use super::profile::{Link, Profile, Report};

/// The bands of the time chart, from the bottom up: a CSS class, a label and the seconds.
type Band = (&'static str, &'static str, fn(&Profile) -> f64);
pub const BANDS: [Band; 4] = [
    ("own", "Outside MPI", Profile::outside_mpi),
    ("p2p", "Point-to-point", |it| it.point_to_point_seconds),
    ("coll", "Collectives", Profile::in_collectives),
    ("end", "MPI_Finalize", |it| it.finalize_seconds),
];

const MOST_COLUMNS: usize = 256;
const MOST_CELLS: usize = 64;
const SHADES: usize = 5;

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
    let (left, top, width, height) = (44.0, 8.0, 840.0, 170.0);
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
        let (mut y, whole) = (top + height, rank.seconds.max(rank.in_mpi()));
        for (path, (.., seconds)) in paths.iter_mut().zip(BANDS) {
            let tall = height * seconds(rank) / whole;
            if tall >= 0.05 {
                y -= tall;
                // Bands overlap a little, or rounding would leave gaps.
                let tall = tall + 0.2;
                *path += &format!("M{x:.2} {y:.1}h{bar:.2}v{tall:.1}h-{bar:.2}z");
            }
        }
    }
    let mut body = String::new();
    for (path, (class, ..)) in paths.iter().zip(BANDS) {
        body += &format!(r#"<path class="{class}" d="{path}"/>"#);
    }
    for percent in [0, 50, 100] {
        let y = top + height * f64::from(100 - percent) / 100.0;
        body += &label(left - 6.0, y + 4.0, "end", &format!("{percent}%"));
    }
    for rank in ticks(report, 16) {
        let x = left + step * ((rank / group) as f64 + 0.5);
        body += &label(x, top + height + 16.0, "middle", &rank.to_string());
    }
    body += &label(left + width / 2.0, top + height + 34.0, "middle", "rank");
    picture(900, 220, "Each rank's time, inside and outside MPI", &body)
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
        // Each shade stands for a quarter as much as the one before.
        let shade = ((most / sum).log(4.0) as usize).min(SHADES - 1);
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
        let x = left + side - 64.0 * (shade + 1) as f64;
        body += &format!(r#"<path class="s{shade}" d="M{x} 370h64v8h-64z"/>"#);
        body += &label(
            x + 64.0,
            393.0,
            "end",
            &unit(most / 4_f64.powi(shade as i32)),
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
        r#"<svg class="bar" viewBox="0 0 100 10" aria-hidden="true"><path class="p2p" d="M0 0h{long:.1}v10H0z"/></svg>"#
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
