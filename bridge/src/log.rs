//! What a standing bridge tells its operator.

use std::fmt::Display;
use std::io::Write;

/// Writes one line to stderr. A client's control characters stay text.
pub fn note(message: impl Display) {
    let mut line = "ringleader: ".to_owned();
    for character in message.to_string().chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    let _ = std::io::stderr().write_all((line + "\n").as_bytes());
}
