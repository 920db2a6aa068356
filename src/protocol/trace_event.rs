//! What a process tells the leader's timeline.

use crate::base::WorkerId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has submitted a job to `other`.
    Called,
    /// It has begun a job from `other`.
    Began,
    Ended,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct TraceEvent {
    pub step: Step,
    /// In nanoseconds of the host's monotonic clock.
    pub time: u64,
    pub thread: u32,
    pub other: WorkerId,
    pub call: u64,
    pub task: u64,
}

impl TraceEvent {
    pub fn to_words(self) -> [u64; 5] {
        [
            (self.step as u64) << 32 | u64::from(self.thread),
            self.time,
            self.other.get(),
            self.call,
            self.task,
        ]
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [first, time, other, call, task] =
            bytemuck::try_pod_read_unaligned::<[u64; 5]>(bytes).ok()?;
        let step = *[Step::Called, Step::Began, Step::Ended].get((first >> 32) as usize)?;
        Some(Self { step, time, thread: first as u32, other: WorkerId(other), call, task })
    }
}
