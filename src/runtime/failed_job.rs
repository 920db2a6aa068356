//! A job that has failed, and whose caller is told once it has been saved.

use std::path::Path;
use std::sync::{Arc, Mutex};

use ringleader_shm::lock;

use super::timers::Timer;
use crate::base::Error;
use crate::task::EncodedJob;

/// What goes into a file, beside the jobs that every worker has run.
pub(crate) struct Unsaved {
    /// Those of a stage.
    pub init_jobs: Arc<[EncodedJob]>,
    /// Makes the later jobs, with the one that has failed last.
    pub jobs: Box<dyn FnOnce() -> Result<Vec<EncodedJob>, String> + Send>,
}

/// What the saving thread gets.
pub(crate) struct FailedJob {
    pub unsaved: Unsaved,
    pub error: Error,
    pub caller: Caller,
    /// It tells the caller if the disk does not answer.
    pub timer: Timer,
}

type Tell = Box<dyn FnOnce(Error) + Send>;

/// Only the first to tell it is heard.
#[derive(Clone)]
pub(crate) struct Caller(Arc<Mutex<Option<(Error, Tell)>>>);

impl Caller {
    pub(super) fn new(error: Error, tell: impl FnOnce(Error) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some((error, Box::new(tell))))))
    }

    /// Gives it the job's error, with the file or the reason why there is none.
    pub fn tell(&self, saved: Result<&Path, &str>) {
        let Some((error, tell)) = lock(&self.0).take() else { return };
        tell(match saved {
            Ok(file) => error
                .with_saved_job(Some(file))
                .followed_by(&format!("; the job is saved in {file:?}")),
            Err(why) => error.followed_by(&format!("; the job is not saved: {why}")),
        });
    }
}
