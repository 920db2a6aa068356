//! Another program that has one of the leader's tasks, spelled differently.

use std::io::Result;

#[ringleader::task(name = "whose")]
fn owner() -> Result<std::string::String> {
    Ok("another build".into())
}

#[ringleader::main]
fn main() {}
