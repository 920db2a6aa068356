//! A callable that has been pickled for any number of jobs.
//!
//! It travels with its first few jobs. Later ones have only its key, with which a worker that lacks it
//! asks the leader.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringleader::task;
use ringleader_shm::lock;
use ringleader_shm::sys::PerProcess;

use crate::parcel::Parcel;

/// So many jobs carry the definition, so that one which is used little costs no request.
const CARRIERS: u32 = 8;

static PUBLISHED: PerProcess<Mutex<BTreeMap<u64, Weak<Published>>>> = PerProcess::new();

#[ringleader::data]
#[derive(Clone)]
pub struct Definition {
    /// Under this number a worker may keep it. With 0 each job has a fresh copy.
    pub key: u64,
    pub name: String,
    pub parcel: Parcel,
}

/// Workers can look its definition up for as long as it lives. Each of its jobs holds it.
pub struct Published {
    pub definition: Definition,
    jobs: AtomicU32,
}

impl Published {
    /// Whether the next job must carry the definition.
    pub fn is_carried(self: &Arc<Self>) -> bool {
        let jobs = self.jobs.load(Relaxed);
        if self.definition.key != 0 && jobs <= CARRIERS {
            self.jobs.store(jobs + 1, Relaxed);
        }
        if jobs == CARRIERS {
            lock(PUBLISHED.get()).insert(self.definition.key, Arc::downgrade(self));
        }
        jobs < CARRIERS
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if *self.jobs.get_mut() > CARRIERS {
            lock(PUBLISHED.get()).remove(&self.definition.key);
        }
    }
}

#[task(name = "ringleader::python::look_up")]
pub fn look_up(key: u64) -> Result<Definition, &'static str> {
    let published = lock(PUBLISHED.get()).get(&key).and_then(Weak::upgrade);
    published.map(|it| it.definition.clone()).ok_or("the function is no longer in use")
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Function(pub Arc<Published>);

#[pymethods]
impl Function {
    /// No other that is alive may have `key`.
    #[new]
    fn new(
        key: u64,
        name: String,
        pickle: &Bound<'_, PyBytes>,
        parts: Vec<Bound<'_, PyAny>>,
        is_reused: bool,
    ) -> PyResult<Self> {
        let definition = Definition { key, name, parcel: Parcel::new(pickle, &parts, is_reused)? };
        Ok(Self(Arc::new(Published { definition, jobs: 0.into() })))
    }
}
