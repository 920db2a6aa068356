//! The job that maps one part of a range.
//!
//! It appends each result to a log that its caller can read whatever happens to the worker. The first
//! item that does not go there ends the job, and is its outcome: the part's last, one whose result is
//! large, one at the end of the time slice, or one that fails, panics, crashes or times out. So every
//! outcome of the job belongs to exactly one item, and those after it have not begun.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::LogWriter;
use ringleader_shm::sys::closure_of;
use rkyv::with::Identity;

use crate::base::{Error, Result};
use crate::codec::parameters::{Owned, Travels};
use crate::runtime::calling_peer;
use crate::task::Task;
use crate::task::closure::{Outcome, task_of};
use crate::task::current::{CurrentJob, check_cancellation};
use crate::task::glue::{reply, with_arguments};
use crate::task::registry::{Instance, listed};

/// The most items between two looks at the clock.
const LONGEST_STRIDE: u64 = 128;
/// A stride that takes longer than this is followed by one of a single item.
const QUICK_STRIDE: Duration = Duration::from_micros(20);

/// An integer type that [`Pool::map_range`](crate::Pool::map_range) can count in.
pub trait RangeIndex: Copy + Ord + sealed::Sealed + 'static {}

pub(super) mod sealed {
    /// Bits wrap around, so that signed numbers count as the others do.
    pub trait Sealed {
        fn to_bits(self) -> u64;
        fn from_bits(bits: u64) -> Self;
    }
}

macro_rules! range_index {
    ($($integer:ty)*) => {$(
        impl RangeIndex for $integer {}

        impl sealed::Sealed for $integer {
            #[inline(always)]
            fn to_bits(self) -> u64 {
                self as u64
            }

            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

range_index!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

/// What follows the attachments of the shared value, and the log if there is one.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// The bits of the first index.
    pub first: u64,
    pub len: u64,
    /// No further item is begun after this time.
    pub time_slice: Duration,
}

impl Part {
    /// A part of one item has a log only to tell how long that took.
    pub fn attach(self, log: Option<Attachment>, arguments: &mut Payload) {
        arguments.push(log.unwrap_or(Attachment::Taken));
        arguments.push(Attachment::Tag([self.first, self.len, self.time_slice.as_nanos() as u64]));
    }

    fn detach(arguments: &mut Payload) -> Result<(Self, Option<LogWriter>)> {
        arguments.check()?;
        let (Some(Attachment::Tag([first, len, nanos])), Some(log)) =
            (arguments.pop(), arguments.pop())
        else {
            return Err(Error::invalid("the job lacks its part of the range"));
        };
        let is_local = calling_peer().is_some_and(|it| !it.connection.is_remote());
        let log = is_local.then(|| LogWriter::open(log)).flatten();
        Ok((Self { first, len, time_slice: Duration::from_nanos(nanos) }, log))
    }
}

/// The closure `F`, which takes an `S` and an `N`.
pub(super) struct RangeClosure<S, N, F, O>(PhantomData<(S, N, F, O)>);

impl<S: Travels, N: RangeIndex, R, F: Fn(&S, N) -> R + Send, O: Outcome<R>>
    RangeClosure<S, N, F, O>
{
    pub fn task(_closure: F) -> &'static Task {
        listed::<Self>()
    }

    fn run(arguments: &mut Payload, result: &mut Payload) -> Result<()> {
        // SAFETY: only `task` lists this function, and it has been given the closure.
        let closure = unsafe { closure_of::<F>() };
        let (Part { first, len, mut time_slice }, log) = Part::detach(arguments)?;
        let is_timed =
            CurrentJob::get().is_some_and(|it| it.flags & crate::protocol::flag::TIMED != 0);
        let taken = Instant::now();
        with_arguments::<Owned<S, Identity>, _>(arguments, |shared| {
            let call = |nth: u64, result: &mut Payload| {
                let index = N::from_bits(first.wrapping_add(nth));
                reply::<O::Value, Identity>(O::of(closure(&shared, index))?, result)
            };
            let Some(mut log) = log else { return call(0, result) };
            let began = Instant::now();
            if !is_timed {
                // A shared value that is slow to decode must be used for longer.
                time_slice = time_slice.max(8 * (began - taken));
            }
            // How much of its time slice it has used, in thousandths.
            let used = |now: Instant| {
                ((now - began).as_nanos() * 1000 / time_slice.as_nanos().max(1)) as u64
            };
            let (mut stride, mut next_look, mut looked) = (1, 0, began);
            for nth in 0.. {
                call(nth, result)?;
                if nth == next_look {
                    let now = Instant::now();
                    if now - began >= time_slice || check_cancellation().is_err() {
                        break;
                    }
                    let is_quick = !is_timed && now - looked < QUICK_STRIDE;
                    stride = if is_quick { LONGEST_STRIDE.min(2 * stride) } else { 1 };
                    (next_look, looked) = (nth + stride, now);
                }
                if nth + 1 >= len || !log.append(result, size_of::<<O::Value as Travels>::Wire>()) {
                    break;
                }
                result.rewind();
            }
            log.note(used(Instant::now()));
            Ok(())
        })
    }
}

impl<S: Travels, N: RangeIndex, R, F: Fn(&S, N) -> R + Send, O: Outcome<R>> Instance
    for RangeClosure<S, N, F, O>
{
    const TASK: &'static Task = &task_of::<Self, F>(Self::run);
}
