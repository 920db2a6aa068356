//! The macros leave a program's own names alone.

use ringleader::{data, task};

#[data]
struct Buffer<T>(Vec<T>);

#[data]
struct SystemTime(u8);

#[task]
fn count(words: Buffer<String>, _at: SystemTime) -> usize {
    words.0.len()
}

fn main() {
    assert_eq!(count(Buffer(vec!["one".into()]), SystemTime(0)), 1);
}
