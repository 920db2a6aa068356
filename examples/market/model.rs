//! What the stages do. The graph and its twin on threads both call these functions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ringleader::{data, task};

pub const FEEDS: u32 = 2;
const SYMBOLS_PER_FEED: u32 = 8;
const LEVELS: u64 = 10;
/// The recorder writes when it has so many ticks, or the first has waited for so long.
pub const BATCH: (usize, Duration) = (4096, Duration::from_millis(5));
pub const THRESHOLD: i64 = 3;

/// Nanoseconds on a clock that all processes share.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// When the feeds begin, and how many ticks each has, how far apart.
#[data]
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start: u64,
    pub ticks: u64,
    pub gap: u64,
}

/// The new size at one price of one symbol. Zero removes that level.
#[data]
#[derive(Clone, Copy)]
pub struct Tick {
    pub symbol: u32,
    is_bid: bool,
    price: i64,
    size: u32,
    /// When it left its feed.
    sent: u64,
}

#[data]
pub struct Top {
    symbol: u32,
    mid: i64,
    sent: u64,
}

#[data]
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Advice {
    Buy,
    Hold,
    Sell,
}

#[data]
pub struct Signal {
    pub symbol: u32,
    pub advice: Advice,
    pub mid: i64,
    pub sent: u64,
}

/// Stands for an exchange. Each feed has symbols of its own, and the same ticks on every run.
#[task]
pub fn feed(number: u32, schedule: Schedule) -> impl Iterator<Item = Tick> {
    let mut random = u64::from(number) + 1;
    (0..schedule.ticks).map(move |nth| {
        let due = schedule.start + nth * schedule.gap;
        std::thread::sleep(Duration::from_nanos(due.saturating_sub(now())));
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (bits, is_bid) = (random >> 32, random >> 31 & 1 == 0);
        let distance = (1 + (bits >> 8) % LEVELS) as i64;
        Tick {
            symbol: number * SYMBOLS_PER_FEED + bits as u32 % SYMBOLS_PER_FEED,
            is_bid,
            price: 10_000 + if is_bid { -2 * distance } else { 2 * distance },
            size: (bits >> 16) as u32 % 2 * 100,
            sent: now(),
        }
    })
}

#[data]
#[derive(Default)]
struct Book {
    bids: BTreeMap<i64, u32>,
    asks: BTreeMap<i64, u32>,
}

#[data]
pub struct Books(BTreeMap<u32, Book>);

#[task(state, checkpoint)]
pub fn empty_books() -> Books {
    Books(BTreeMap::new())
}

#[task]
pub fn update(#[state] books: &mut Books, tick: Tick) -> Top {
    let book = books.0.entry(tick.symbol).or_default();
    let side = if tick.is_bid { &mut book.bids } else { &mut book.asks };
    match tick.size {
        0 => side.remove(&tick.price),
        size => side.insert(tick.price, size),
    };
    let best = book.bids.last_key_value().zip(book.asks.first_key_value());
    let mid = best.map_or(10_000, |(bid, ask)| (bid.0 + ask.0) / 2);
    Top { symbol: tick.symbol, mid, sent: tick.sent }
}

#[data]
pub struct Strategy {
    threshold: i64,
    /// Sixteen times a running mean of each symbol's price.
    means: BTreeMap<u32, i64>,
}

#[task(state, checkpoint)]
pub fn new_strategy() -> Strategy {
    Strategy { threshold: i64::MAX, means: BTreeMap::new() }
}

#[task]
pub fn set_threshold(#[state] strategy: &mut Strategy, threshold: i64) {
    strategy.threshold = threshold;
}

#[task]
pub fn advise(#[state] strategy: &mut Strategy, Top { symbol, mid, sent }: Top) -> Signal {
    let mean = strategy.means.entry(symbol).or_insert(16 * mid);
    *mean += mid - *mean / 16;
    let advice = match mid - *mean / 16 {
        excess if excess >= strategy.threshold => Advice::Sell,
        excess if -excess >= strategy.threshold => Advice::Buy,
        _ => Advice::Hold,
    };
    Signal { symbol, advice, mid, sent }
}

/// How many ticks each symbol has had, and their volume.
#[data]
pub struct Recorder(PathBuf, BTreeMap<u32, (u64, u64)>);

#[task(state, checkpoint)]
pub fn new_recorder(path: &Path) -> Recorder {
    Recorder(path.into(), BTreeMap::new())
}

#[task]
pub fn record(#[state] recorder: &mut Recorder, ticks: Vec<Tick>) {
    for tick in ticks {
        let (count, volume) = recorder.1.entry(tick.symbol).or_default();
        (*count, *volume) = (*count + 1, *volume + u64::from(tick.size));
    }
}

#[task]
pub fn write_record(#[state] recorder: &Recorder) -> std::io::Result<()> {
    let line = |(symbol, (count, volume))| format!("{symbol},{count},{volume}\n");
    std::fs::write(&recorder.0, recorder.1.clone().into_iter().map(line).collect::<String>())
}

/// What one run has given.
#[derive(Default)]
pub struct Outcome {
    /// Two feeds have no order between them, so only each symbol's signals have one.
    pub signals: BTreeMap<u32, Vec<(Advice, i64)>>,
    /// From each tick's feed to its signal's receiver, in nanoseconds.
    latencies: Vec<u64>,
}

impl Outcome {
    pub fn add(&mut self, signal: Signal) {
        self.latencies.push(now().saturating_sub(signal.sent));
        self.signals.entry(signal.symbol).or_default().push((signal.advice, signal.mid));
    }

    pub fn latency(&mut self, percent: usize) -> Duration {
        self.latencies.sort_unstable();
        let at = self.latencies.len() * percent / 100;
        Duration::from_nanos(self.latencies.get(at).copied().unwrap_or(0))
    }
}
