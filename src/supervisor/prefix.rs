//! Merges the workers' lines into one stream, with `[worker N] ` before each.

use std::io::Write;

use crate::base::WorkerId;

/// The state of one of the leader's output streams.
#[derive(Default)]
pub(super) struct Prefixer {
    /// Whose progress is on the last line, which has no newline yet.
    drawing: Option<WorkerId>,
    /// False at the start of a line, and after a carriage return.
    is_past_prefix: bool,
}

impl Prefixer {
    /// Appends a line to `text`, or a piece of one that is being redrawn with `\r`.
    pub fn write(&mut self, text: &mut Vec<u8>, worker: WorkerId, bytes: &[u8], is_progress: bool) {
        if self.drawing.take_if(|other| *other != worker).is_some() {
            // Progress draws over progress, so that several bars do not scroll the terminal.
            if !is_progress {
                text.push(b'\n');
            } else if self.is_past_prefix {
                text.push(b'\r');
            }
            self.is_past_prefix = false;
        }
        let prefix = |text: &mut Vec<u8>| drop(write!(text, "[worker {worker}] "));
        if self.drawing.is_none() && !is_progress && matches!(bytes, b"" | b"\r") {
            prefix(text);
        }
        for part in bytes.split_inclusive(|&byte| byte == b'\r') {
            if !self.is_past_prefix && part != b"\r" {
                prefix(text);
            }
            text.extend_from_slice(part);
            self.is_past_prefix = !part.ends_with(b"\r");
        }
        self.drawing = is_progress.then_some(worker);
        if !is_progress {
            text.push(b'\n');
            self.is_past_prefix = false;
        }
    }
}
