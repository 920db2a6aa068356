//! This process's shared heap, which all its clusters and buffers use.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use ringleader_shm::heap::{Heap, HeapUsage};
use ringleader_shm::sys::PerProcess;

use crate::base::{Error, Result};

static HEAP: PerProcess<OnceLock<Arc<Heap>>> = PerProcess::new();

thread_local! {
/// In a shared worker, the heap of the client whose job this thread runs.
static CLIENTS: RefCell<Option<Arc<Heap>>> = const { RefCell::new(None) };
}

pub(crate) fn get() -> Result<Arc<Heap>> {
    let clients = CLIENTS.try_with(|it| it.borrow().clone()).ok().flatten();
    match clients.filter(|heap| !heap.is_inherited()).or_else(|| HEAP.get().get().cloned()) {
        Some(heap) => Ok(heap),
        None => Ok(Heap::found().map(|new| HEAP.get().get_or_init(|| new).clone())?),
    }
}

/// Makes this thread allocate from `heap`, or from the process's again.
#[cfg(feature = "bridge")]
pub(crate) fn switch_to(heap: Option<Arc<Heap>>) {
    CLIENTS.set(heap);
}

/// Gives a worker the heap that its leader admitted.
pub(crate) fn install(heap: Arc<Heap>) -> Result<()> {
    HEAP.get().set(heap).map_err(|_| {
        Error::invalid("a buffer was made before `ringleader::init()`, which must come first")
    })
}

/// Limits the shared memory that this process allocates for buffers, arguments and results.
///
/// The default is three quarters of the cgroup's memory limit, or of the machine's memory.
/// [`ClusterBuilder::heap_limit`](crate::ClusterBuilder::heap_limit) sets the workers' limit.
pub fn set_heap_limit(bytes: usize) -> Result<()> {
    get().map(|heap| heap.set_limit(bytes))
}

/// How much shared memory this process has allocated.
pub fn heap_usage() -> Result<HeapUsage> {
    Ok(get()?.usage())
}
