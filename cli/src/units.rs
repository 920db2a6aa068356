//! Sizes and times, as people write them.

use std::time::Duration;

const PREFIXES: [char; 4] = ['K', 'M', 'G', 'T'];

/// `K` and `KiB` are 1,024 bytes, and `KB` is 1,000.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = PREFIXES.iter().position(|&it| unit.starts_with(it)).map_or(0, |at| at + 1);
    let base = match &unit[power.min(1)..] {
        "" | "IB" if power > 0 => Some(1024_f64),
        "" | "B" => Some(1000.0),
        _ => None,
    };
    let bytes =
        number.trim().parse::<f64>().ok().zip(base).map(|(it, base)| it * base.powi(power as i32));
    let bytes = bytes.filter(|it| (0.0..u64::MAX as f64).contains(it));
    bytes.map(|it| it as u64).ok_or("expected a size such as 500M or 20GiB".into())
}

pub fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() as usize / 10).min(PREFIXES.len()) {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.1} {}iB", bytes as f64 / 1024_f64.powi(power as i32), PREFIXES[power - 1])
        }
    }
}

/// Three digits, and the unit of the first step that they fit in.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals =
        if step == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[step])
}

pub fn count(value: f64) -> String {
    scaled(value, &["", " k", " M", " G"])
}

pub fn time(time: Duration) -> String {
    if time.as_secs() < 60 {
        scaled(time.as_nanos() as f64, &[" ns", " µs", " ms", " s"])
    } else {
        span(time)
    }
}

pub fn span(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86400, seconds / 3600 % 24),
    }
}

#[test]
fn sizes_are_read_as_people_write_them() {
    let sizes = ["0", "12b", "1k", " 1.5 MiB ", "2GB", "1T"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [0, 12, 1024, 3 << 19, 2_000_000_000, 1 << 40]);
    for text in ["", "M", "-1", "1 iB", "1 MM", "1é", "inf", "99999999999T"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}
