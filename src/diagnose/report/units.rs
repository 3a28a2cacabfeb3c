//! Figures as people read them.

pub fn time(seconds: f64) -> String {
    let units = [(3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")];
    let found = units
        .into_iter()
        .find(|(size, _)| seconds >= if *size > 1.0 { size * 2.0 } else { *size });
    let (size, unit) = found.unwrap_or((1e-6, "µs"));
    format!("{} {unit}", rounded(seconds / size))
}

pub fn bytes(bytes: f64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = (bytes.max(1.0).log2() as usize / 10).min(units.len() - 1);
    format!(
        "{} {}",
        rounded(bytes / 1024_f64.powi(power as i32)),
        units[power]
    )
}

pub fn share(part: f64, whole: f64) -> String {
    match if whole > 0.0 {
        100.0 * part / whole
    } else {
        0.0
    } {
        percent if percent > 0.0 && percent < 1.0 => "under 1%".into(),
        percent => format!("{percent:.0}%"),
    }
}

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

pub fn counted(number: usize, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number as u64),
        if number == 1 { "" } else { "s" }
    )
}

fn rounded(figure: f64) -> String {
    let text = format!("{figure:.*}", usize::from(figure < 10.0));
    text.trim_end_matches(".0").into()
}
