//! Reads a fuzzer's bytes in order, so that seeds are easy to write.

/// Past its end it gives zeros and empty slices.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The next byte, if there is one.
    pub fn step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn byte(&mut self) -> u8 {
        self.step().unwrap_or(0)
    }

    pub fn word(&mut self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|_| self.byte()))
    }

    /// Bytes after their number, which takes two.
    pub fn piece(&mut self) -> &'a [u8] {
        let len = usize::from(u16::from_le_bytes([self.byte(), self.byte()]));
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    /// What [`Self::piece`] reads as `bytes`.
    pub fn piece_of(bytes: &[u8]) -> Vec<u8> {
        [&u16::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat()
    }
}
