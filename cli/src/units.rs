//! Sizes and times, as people write them.

use std::time::Duration;

use bytesize::ByteSize;
use human_repr::{HumanCount, HumanDuration};

/// `K` and `KiB` are 1,024 bytes, and `KB` is 1,000, as for GNU's tools.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let mut text = text.trim().trim_start_matches('+').to_ascii_uppercase();
    // To `ByteSize`, a bare `K` is 1,000.
    if text.ends_with(['K', 'M', 'G', 'T', 'P', 'E']) {
        text += "iB";
    }
    match text.parse() {
        // One that overflows comes out as the maximum.
        Ok(ByteSize(bytes)) if bytes < u64::MAX => Ok(bytes),
        _ => Err("expected a size such as 500M or 20GiB".into()),
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds =
        text.trim_end_matches('s').trim().parse().ok().filter(|&it| it > 0.0 && it <= 1e6);
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, above 0 and up to 1000000".into())
}

/// Returns a fraction.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    let percent =
        text.trim_end_matches('%').trim().parse().ok().filter(|&it| it > 0.0 && it < 100.0);
    percent.map(|it: f64| it / 100.0).ok_or("expected a percentage between 0 and 100".into())
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn count(value: f64) -> String {
    value.human_count_bare().to_string().trim_end().into()
}

pub fn time(time: Duration) -> String {
    time.human_duration().to_string()
}

#[test]
fn figures_have_their_units() {
    assert_eq!([12, 3 << 19].map(size), ["12 B", "1.5 MiB"]);
    assert_eq!([0.0, 13_400_000.0].map(count), ["0", "13.4 M"]);
    let times = [231, 1_440, 3_725_000_000_000].map(Duration::from_nanos);
    assert_eq!(times.map(time), ["231 ns", "1.4 µs", "1:02:05"]);
    assert_eq!(["2GB", "1T"].map(parse_size), [Ok(2_000_000_000), Ok(1 << 40)]);
}
