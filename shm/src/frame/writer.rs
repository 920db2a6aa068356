//! Fills a payload with an encoded value.

use super::{INLINE_LIMIT, Payload, SHORT_LIMIT};

/// Writes a body. Past its capacity it only counts, so that a second pass can go straight into a
/// block of the exact size.
pub struct BodyWriter<'a> {
    payload: &'a mut Payload,
    position: usize,
    /// Borrowed, so that a writer has nothing to drop.
    block: Option<&'a mut [u8]>,
}

impl<'a> BodyWriter<'a> {
    /// Starts the body of an empty payload.
    #[inline]
    pub fn new(payload: &'a mut Payload) -> Self {
        Self { payload, position: 0, block: None }
    }

    /// Starts it again, in `block`. That must then be [made the body](Payload::set_block).
    pub fn in_block(payload: &'a mut Payload, block: &'a mut [u8]) -> Self {
        Self { payload, position: 0, block: Some(block) }
    }

    /// The bytes written or counted so far.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// Appends `bytes`, or counts them if they do not fit.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        let (start, end) = (self.position, self.position.saturating_add(bytes.len()));
        self.position = end;
        let room = match end > SHORT_LIMIT || self.block.is_some() {
            true => self.long_room(),
            false => bytemuck::cast_slice_mut(self.payload.grow_to(end)),
        };
        if let Some(target) = room.get_mut(start..).and_then(|rest| rest.get_mut(..bytes.len())) {
            target.copy_from_slice(bytes);
        }
    }

    #[inline(never)]
    fn long_room(&mut self) -> &mut [u8] {
        match &mut self.block {
            Some(block) => block,
            None if self.position > INLINE_LIMIT => &mut [],
            None => bytemuck::cast_slice_mut(self.payload.grow_long(self.position)),
        }
    }

    /// The length of a body that was too long for private memory, and was only counted.
    #[inline(always)]
    pub fn counted(&self) -> Option<usize> {
        (self.position > INLINE_LIMIT).then_some(self.position)
    }
}
