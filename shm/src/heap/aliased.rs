//! For code in another language, whose arrays several holders may write to.

use super::Bytes;
use crate::sys::is_guarded;
use crate::{Error, Result};

impl Bytes {
    /// Maps them for writing, and gives their address. Whoever writes there must see to it that no
    /// slice of them exists in any process meanwhile.
    pub fn address_for_writing(&self) -> Result<*mut u8> {
        self.check()?;
        if is_guarded() {
            return Err(Error::malformed(
                "with `guard_memory`, only a `BufferMut` can be written to",
            ));
        }
        self.0.block.segment.address(self.0.offset..self.0.offset + self.0.len, true)
    }
}
