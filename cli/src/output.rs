//! How a subcommand prints, and how it fails.

use std::io::Write;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A reader that has gone is no failure.
pub fn print(text: &str) -> Result {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {cause}").into())
        }
        _ => Ok(()),
    }
}
