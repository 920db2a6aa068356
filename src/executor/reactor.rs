//! Gives the futures of tasks tokio's timers, sockets and `spawn`.
//!
//! A task's future is polled by the executor thread, so it need not be `Send`, and a job that blocks
//! is known by its record. Tokio's own thread only drives the timers, the sockets and what is spawned.

use crate::base::Result;

/// Without the feature there is no runtime to enter.
#[cfg(not(feature = "tokio"))]
pub async fn on_runtime<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    future.await
}

#[cfg(not(feature = "tokio"))]
pub(crate) fn drop_on_runtime<T>(value: T) {
    drop(value);
}

#[cfg(feature = "tokio")]
pub(crate) use with_tokio::drop_on_runtime;
#[cfg(feature = "tokio")]
pub use with_tokio::on_runtime;

#[cfg(feature = "tokio")]
mod with_tokio {
    use std::pin::Pin;
    use std::sync::Mutex;

    use ringleader_shm::lock;
    use ringleader_shm::sys::PerProcess;
    use tokio::runtime::{Builder, Handle};

    use super::Result;
    use crate::base::cannot;

    static RUNTIME: PerProcess<Mutex<Option<Handle>>> = PerProcess::new();

    fn runtime() -> Result<Handle> {
        let mut known = lock(RUNTIME.get());
        if let Some(handle) = &*known {
            return Ok(handle.clone());
        }
        let failed = |cause| cannot("start tokio", cause);
        let runtime = Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("rl-tokio".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>())).map_err(failed)?;
        Ok(known.insert(handle).clone())
    }

    /// Drops a value whose destructor may use the runtime, if that has been started.
    pub(crate) fn drop_on_runtime<T>(value: T) {
        let handle = lock(RUNTIME.get()).clone();
        let _entered = handle.as_ref().map(Handle::enter);
        drop(value);
    }

    struct Unfinished<F>(Option<Pin<Box<F>>>);

    impl<F> Drop for Unfinished<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(drop_on_runtime);
        }
    }

    /// Polls and drops `future` in the runtime's context. The first call starts the runtime.
    pub async fn on_runtime<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
        let (handle, mut unfinished) = (runtime()?, Unfinished(None));
        let future = unfinished.0.insert(Box::pin(future));
        let output = std::future::poll_fn(|context| {
            let _entered = handle.enter();
            future.as_mut().poll(context)
        });
        let output = output.await;
        unfinished.0 = None;
        output
    }
}
