//! Decides when a stage lets its sender get ahead. Reading right behind a sender takes each cache line from
//! it while it writes there, which slows it down.

/// So many frames at one reading mean that items stream in.
const STREAM: usize = 8;
/// So many mean that the sender is far enough ahead.
const AHEAD: usize = 64;
/// The stream is over after so many readings of at most one frame.
const PATIENCE: u8 = 4;

#[derive(Default)]
pub(super) struct Pacer {
    patience: u8,
    is_ahead: bool,
}

impl Pacer {
    /// Whether to let some time pass before the next reading.
    pub fn should_lag(&self) -> bool {
        self.patience > 0 && !self.is_ahead
    }

    pub fn note_read(&mut self, frames: usize) {
        self.is_ahead = frames >= AHEAD;
        match frames {
            0 | 1 => self.patience = self.patience.saturating_sub(1),
            STREAM.. => self.patience = PATIENCE,
            _ => {}
        }
    }
}
