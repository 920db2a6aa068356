//! A target writes its own seeds as it starts, so they follow the formats and none is committed.

use std::fs;
use std::path::Path;

/// Puts `seeds` into the corpus that `cargo fuzz run` gives to `target`.
pub fn sow(target: &str, seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}
