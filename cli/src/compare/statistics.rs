//! From pairs of times to a ratio, its interval and a verdict.
//!
//! The ratio is the median over the pairs, so a pair that other work has disturbed counts no more
//! than any other. The interval inverts the sign test, and assumes no distribution. It is looked at
//! again and again until it decides, which would make an ordinary interval lie; so it is a
//! confidence sequence, which holds for all numbers of pairs at once.

/// The chance that any interval of one comparison misses its true ratio.
const RISK: f64 = 0.05;
/// Fewer can give a verdict, but only a rough ratio.
const ENOUGH_PAIRS: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Slower,
    Faster,
    Same,
    Unsure,
}

#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    /// New over old.
    pub ratio: f64,
    /// There is none while the pairs are too few.
    pub interval: Option<(f64, f64)>,
    pub verdict: Verdict,
    pub pairs: usize,
    pub old_time: f64,
}

impl Estimate {
    /// Each pair is the old time and the new, and there must be one. The risk is divided among
    /// `benchmarks`.
    pub fn new(pairs: &[[f64; 2]], threshold: f64, benchmarks: usize) -> Self {
        let ratios = sorted(pairs.iter().map(|[old, new]| new / old));
        let interval = outliers(ratios.len(), RISK / benchmarks as f64)
            .map(|count| (ratios[count], ratios[ratios.len() - 1 - count]));
        let (least, most) = (1.0 - threshold, 1.0 + threshold);
        let verdict = match interval {
            Some((low, _)) if low > most => Verdict::Slower,
            Some((_, high)) if high < least => Verdict::Faster,
            Some((low, high)) if low >= least && high <= most => Verdict::Same,
            _ => Verdict::Unsure,
        };
        let old_time = median(&sorted(pairs.iter().map(|it| it[0])));
        Self { ratio: median(&ratios), interval, verdict, pairs: pairs.len(), old_time }
    }

    pub fn is_final(&self) -> bool {
        self.verdict != Verdict::Unsure && self.pairs >= ENOUGH_PAIRS
    }
}

/// The order of the sides in a pair, by the Thue–Morse sequence: each two pairs have both orders,
/// and there is no period for other work to fall in step with.
pub fn order(pair: usize) -> [usize; 2] {
    if pair.count_ones().is_multiple_of(2) { [0, 1] } else { [1, 0] }
}

/// What stands for the samples of one process. Other work only ever adds time.
pub fn lower_quartile(times: impl Iterator<Item = f64>) -> Option<f64> {
    let times = sorted(times);
    times.get(times.len() / 4).copied()
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// How many of `n` sorted values the interval for their median leaves out at each end.
///
/// Each value is below the true median as a fair coin shows heads. After `k` heads, a coin whose bias
/// is drawn uniformly is 2ⁿ / ((n + 1) · C(n, k)) times as likely as the fair one. That ratio is a
/// martingale, so by Ville's inequality the chance that it ever reaches 1 / `risk` is at most `risk`.
fn outliers(n: usize, risk: f64) -> Option<usize> {
    let mut log_ratio = n as f64 * 2_f64.ln() - (n as f64 + 1.0).ln();
    let is_ruled_out = |&k: &usize| {
        let is_so = log_ratio >= -risk.ln();
        log_ratio -= ((n - k) as f64 / (k + 1) as f64).ln();
        is_so
    };
    (0..n / 2).take_while(is_ruled_out).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures as the command does, on a machine whose speed wanders and jumps, that disturbs one
    /// process in ten, and that favours the second of a pair.
    fn simulate(seed: u64, ratio: f64, threshold: f64, benchmarks: usize) -> Estimate {
        let (mut random, mut speed) = (fastrand::Rng::with_seed(seed), 1.0);
        let mut pairs = Vec::new();
        loop {
            let mut pair = [1.0, ratio];
            for (side, favour) in order(pairs.len()).into_iter().zip([1.0, 0.995]) {
                speed = if random.u8(..20) == 0 { 1.0 + random.f64() } else { speed * 1.002 };
                let delay = if random.u8(..10) == 0 { 3.0 } else { 0.06 } * random.f64();
                pair[side] *= speed * favour * (1.0 + delay);
            }
            pairs.push(pair);
            let estimate = Estimate::new(&pairs, threshold, benchmarks);
            if estimate.is_final() || pairs.len() == 200 {
                return estimate;
            }
        }
    }

    #[test]
    fn verdicts_follow_the_true_ratio() {
        for (ratio, expected) in
            [(1.0, Verdict::Same), (1.05, Verdict::Slower), (0.95, Verdict::Faster)]
        {
            let verdicts: Vec<_> =
                (0..100).map(|seed| simulate(seed, ratio, 0.02, 1).verdict).collect();
            let count = |verdict| verdicts.iter().filter(|&&it| it == verdict).count();
            assert!(count(expected) >= 95, "{ratio}: {verdicts:?}");
            assert_eq!(count(expected) + count(Verdict::Unsure), 100, "{ratio}: {verdicts:?}");
        }
    }

    /// With no threshold, any interval that misses the true ratio at any time is an alarm.
    #[test]
    fn the_risk_holds_for_a_whole_suite_however_often_it_is_looked_at() {
        let has_alarm = |suite: &u64| {
            (0..5).any(|it| simulate(suite * 5 + it, 1.0, 0.0, 5).verdict != Verdict::Unsure)
        };
        assert!((0..40).filter(has_alarm).count() <= 2);
    }

    /// Follows every sequence of coins, with no sampling.
    #[test]
    fn the_chance_of_ever_missing_the_median_is_just_below_the_risk() {
        for risk in [0.05, 0.001] {
            let mut unmissed = vec![1.0];
            for n in 1..=1000 {
                let before = |k: usize| unmissed.get(k).unwrap_or(&0.0) / 2.0;
                let kept = outliers(n, risk).map_or(0..n + 1, |count| count + 1..n - count);
                let chance =
                    |k| if kept.contains(&k) { before(k) + before(k.wrapping_sub(1)) } else { 0.0 };
                unmissed = (0..=n).map(chance).collect();
            }
            let missed = 1.0 - unmissed.iter().sum::<f64>();
            assert!((risk / 2.0..risk).contains(&missed), "{missed} of {risk}");
        }
    }

    #[test]
    fn more_benchmarks_need_more_pairs() {
        let verdict = |pairs, among| Estimate::new(&vec![[2.0, 3.0]; pairs], 0.02, among).verdict;
        for (benchmarks, pairs) in [(1, 8), (20, 13), (1000, 19)] {
            assert_eq!(verdict(pairs - 1, benchmarks), Verdict::Unsure);
            assert_eq!(verdict(pairs, benchmarks), Verdict::Slower);
        }
    }

    #[test]
    fn the_interval_is_of_the_pairs_and_must_clear_the_threshold() {
        let pairs: Vec<_> = (1..=20).rev().map(|it| [128.0, f64::from(128 + it)]).collect();
        let estimate = Estimate::new(&pairs, 0.02, 1);
        assert_eq!(estimate.ratio, 138.5 / 128.0);
        assert_eq!(estimate.interval, Some((132.0 / 128.0, 145.0 / 128.0)));
        let verdicts = [0.03, 0.04, 0.13, 0.14].map(|it| Estimate::new(&pairs, it, 1).verdict);
        assert_eq!(verdicts, [Verdict::Slower, Verdict::Unsure, Verdict::Unsure, Verdict::Same]);
    }
}
