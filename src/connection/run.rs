//! Reads many small frames in a row.

use ringleader_shm::link::{Lane, Link};

/// A long run ends where the ring ended when that was found, and is fetched ahead. To follow the sender any
/// further would take each line from it while it writes there.
#[derive(Default)]
pub(super) struct Run {
    frames: usize,
    horizon: u64,
    /// It has had all that the ring held.
    pub has_drained: bool,
}

impl Run {
    /// Whether to look for another frame in the control lane.
    #[inline(always)]
    pub fn goes_on(&mut self, link: &mut Link) -> bool {
        self.frames += 1;
        if self.frames == 3 {
            self.horizon = link.horizon(Lane::Control);
        } else if self.frames > 3 {
            self.has_drained = link.position(Lane::Control) == self.horizon;
            if !self.has_drained {
                link.read_ahead(Lane::Control);
            }
        }
        !self.has_drained
    }
}
