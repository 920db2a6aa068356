//! Three kinds of work for `measure.sh`. Built with `MORE_WORK` set, each does 5 % more.

use std::collections::HashMap;
use std::hint::black_box;

use criterion::Criterion;

const ROUNDS: usize = if option_env!("MORE_WORK").is_some() { 21 } else { 20 };

fn xorshift(mut state: u64) -> u64 {
    state ^= state << 13;
    state ^= state >> 7;
    state ^ state << 17
}

fn bench<T>(criterion: &mut Criterion, name: &str, round: impl Fn() -> T) {
    criterion.bench_function(name, |it| {
        it.iter(|| (0..black_box(ROUNDS)).for_each(|_| _ = black_box(round())));
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let numbers: Vec<_> =
        std::iter::successors(Some(1), |&it| Some(xorshift(it))).take(4096).collect();
    bench(&mut criterion, "arithmetic", || (0..50).fold(black_box(1), |it, _| xorshift(it)));
    bench(&mut criterion, "hashing", || {
        black_box(&numbers[..100]).iter().map(|it| (it, it.to_string())).collect::<HashMap<_, _>>()
    });
    bench(&mut criterion, "sorting", || {
        let mut copy = black_box(&numbers).clone();
        copy.sort_unstable();
        copy
    });
}
