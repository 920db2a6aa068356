//! A relay's share of the limit on descriptors, which all the sessions of a bridge have in common.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader_shm::sys::allow_descriptors;

static TOTAL: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct DescriptorBudget(AtomicU64);

impl DescriptorBudget {
    pub fn raise_to(&self, descriptors: u64) {
        let more = descriptors.saturating_sub(self.0.fetch_max(descriptors, Relaxed));
        allow_descriptors(TOTAL.fetch_add(more, Relaxed) + more);
    }
}

impl Drop for DescriptorBudget {
    fn drop(&mut self) {
        TOTAL.fetch_sub(*self.0.get_mut(), Relaxed);
    }
}
