use ringleader::task;

struct Settings;

#[task]
fn mutable(_numbers: &mut [u8]) {}

#[task]
fn string(_text: &String) {}

#[task]
fn vector(_numbers: &Vec<u8>) {}

#[task]
fn other(_fine: u8, _settings: &Settings) {}

#[task]
fn lookup(_prices: &std::collections::HashMap<String, u32>) {}

#[task(state)]
async fn shared_state(#[state] _settings: &mut Settings) {}

#[task]
fn inner_reference(_text: Option<&str>) {}

#[task]
fn opaque(_text: impl AsRef<str>) {}

#[task]
fn forever(_text: &'static str) {}

#[task]
fn owned_state(#[state] _settings: Settings) {}

#[task]
fn borrowed_result(text: &str) -> &str {
    text
}

fn main() {}
