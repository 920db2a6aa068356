use ringleader::{Archived, BufferMut, data, task};

struct Plain;
struct Other;

#[data]
struct Holder {
    planes: Vec<BufferMut<u8>>,
}

#[task]
fn not_data(_fine: u8, _value: Plain) {}

#[task]
fn not_numbers(_texts: &[String]) {}

#[task]
fn borrowed_mutable_buffer(_holder: &Archived<Holder>) {}

#[task]
fn not_an_error() -> Result<u8, Plain> {
    Err(Plain)
}

#[task]
fn result_not_data() -> Other {
    Other
}

fn main() {}
