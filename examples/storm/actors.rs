//! The load of actors: shared and alone, with and without restarts.

use std::time::Duration;

use fastrand::Rng;
use ringleader::{Actor, Buffer, Cluster, Result, actor, task};

use crate::loads::any_len;
use crate::tally::TALLY;
use crate::tasks::*;

/// It holds a buffer, which shows as a leak if the actor is never dropped.
struct Ledger {
    number: u64,
    words: Buffer<u64>,
    entries: u64,
}

#[actor]
impl Ledger {
    fn new(number: u64, words: Buffer<u64>) -> Self {
        Self { number, words, entries: 0 }
    }

    /// Returns how many there were before.
    fn enter(&mut self, number: u64) -> u64 {
        mix_once(number);
        self.entries += 1;
        self.entries - 1
    }

    async fn enter_slowly(&mut self, number: u64) -> u64 {
        let before = self.entries;
        tokio::time::sleep(Duration::from_micros(200)).await;
        self.enter(number);
        before
    }

    fn is_whole(&self) -> bool {
        is_whole(self.number, self.words.len(), self.words.clone())
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        self.words.iter().copied().take(300)
    }
}

#[task]
fn audit(ledger: LedgerActor) -> Result<bool> {
    ledger.is_whole().call()
}

pub fn round(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (number, len, restarts) = (numbers(1), any_len(random), random.u32(..3));
    let new = LedgerActor::new(number, make_buffer(number, len).unwrap()).restart(restarts);
    let new = if random.u8(..16) == 0 { new.alone() } else { new };
    let ledger = TALLY.survive("a new actor", cluster.pool().create(new))?;
    let enter = |_| match random.bool() {
        true => ledger.enter(numbers(1)).spawn(),
        false => ledger.enter_slowly(numbers(1)).spawn(),
    };
    let entries: Vec<_> = (0..20).map(enter).collect();
    let entries: Vec<_> = entries.into_iter().map(|it| it.wait()).collect();
    // A new life counts from nothing again.
    let is_first_life = ledger.restarts() == 0;
    for (at, before) in (0..).zip(entries) {
        let is_in_turn = |before| before == at || before < at && !is_first_life;
        TALLY.expect("an actor's method", before.map(is_in_turn), true);
    }
    let words = ledger.words().collect::<Result<Vec<_>>>();
    TALLY.expect("an actor's stream", words, pattern(number, len).take(300).collect());
    // Nobody waits for this one, and the job has the last handle.
    drop(ledger.enter_slowly(numbers(1)).spawn());
    TALLY.expect("a passed actor", cluster.pool().call(audit::job(ledger)), true);
    Some(())
}
