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

/// Such as `0-3,8`, for numbers in order.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|one, next| one.checked_add(1) == Some(*next));
    let runs = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

/// Such as `2027-01-02T05:04:00Z`, for seconds since 1970.
pub fn date(time: u64) -> String {
    // SAFETY: all zeroes are a valid `tm`, which is all that the call writes.
    let parts = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::gmtime_r(&(time as _), &mut parts);
        parts
    };
    let (year, month, day) = (
        1900 + i64::from(parts.tm_year),
        1 + parts.tm_mon,
        parts.tm_mday,
    );
    let (hour, minute, second) = (parts.tm_hour, parts.tm_min, parts.tm_sec);
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

fn rounded(figure: f64) -> String {
    let text = format!("{figure:.*}", usize::from(figure < 10.0));
    text.trim_end_matches(".0").into()
}
