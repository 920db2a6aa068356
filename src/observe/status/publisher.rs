//! The thread that publishes a named cluster's figures.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use ringleader_shm::lock;

use super::sampler::Sampler;
use crate::base::{Result, cannot};

const INTERVAL: Duration = Duration::from_millis(500);

/// Dropping the sender ends the thread.
#[derive(Default)]
pub(crate) struct Publisher(Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>);

impl Publisher {
    /// The first figures are out when it returns. It does nothing for a cluster with no name.
    pub fn start(&self, sampler: &Arc<Sampler>) -> Result<()> {
        if sampler.name.is_none() || cfg!(not(any(feature = "status", feature = "metrics"))) {
            return Ok(());
        }
        let (sampler, (stop, stopped), (started, has_started)) =
            (sampler.clone(), mpsc::channel(), mpsc::channel::<()>());
        let run = move || {
            #[cfg(feature = "status")]
            let mut page = super::page::Writer::default();
            #[cfg(feature = "metrics")]
            let mut gauges = super::gauges::Gauges::default();
            let mut started = Some(started);
            loop {
                let _status = sampler.sample();
                #[cfg(feature = "status")]
                page.publish(&_status);
                #[cfg(feature = "metrics")]
                gauges.publish(&_status);
                started.take();
                if stopped.recv_timeout(INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        let thread = ringleader_shm::sys::spawn_thread("rl-status", run);
        *lock(&self.0) = Some((stop, thread.map_err(|cause| cannot("start a thread", cause))?));
        let _ = has_started.recv();
        Ok(())
    }

    /// Also takes the page down.
    pub fn stop(&self) {
        let running = lock(&self.0).take();
        running.map(|(stop, thread)| {
            drop(stop);
            thread.join()
        });
    }
}
