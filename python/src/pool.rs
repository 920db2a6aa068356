//! A cluster of Python workers.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator};
use ringleader::{Cluster, Membership, WorkerId};
use ringleader_shm::lock;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::actor::{Actor, ObjectActor};
use crate::call::{Call, Callee, Collector};
use crate::errors::{OrRaise, exception_for};
use crate::function::Function;
use crate::hosts::Hosts;
use crate::options::Options;
use crate::output::Output;
use crate::parcel::{Arguments, Parcel};
use crate::tasks;
use crate::waiting::interruptibly;

/// The most that the library allows, since `submit` is not expected to block.
const QUEUE_LIMIT: usize = 1 << 24;
/// How long a shutdown waits for the workers that have been signalled, which may have a handler.
const DEATH_WAIT: Duration = Duration::from_secs(1);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings<'py> {
    workers: Option<usize>,
    name: String,
    python: PathBuf,
    arguments: Vec<OsString>,
    local_environment: HashMap<OsString, OsString>,
    max_tasks_per_child: Option<u64>,
    standby: usize,
    hosts: Vec<Bound<'py, Hosts>>,
    /// A pickle for `_worker.prepare`, and its parts.
    preparation: (Bound<'py, PyBytes>, Vec<Bound<'py, PyAny>>),
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Pool {
    cluster: Arc<Cluster>,
    pool: ringleader::Pool,
    /// The workers that have been sent a signal, and the news since then.
    signalled: Mutex<Option<(Vec<WorkerId>, Receiver<Membership>)>>,
}

impl Pool {
    fn spawn(
        &self,
        (collector, options): (&Bound<'_, Collector>, &Options),
        function: &Function,
        arguments: Arguments,
    ) -> PyResult<Call> {
        let py = collector.py();
        collector.get().check_open(py)?;
        let definition = &function.0.definition;
        let job = match function.0.is_carried() {
            true => tasks::call::job(definition, arguments),
            false => tasks::call_by_key::job(definition.key, arguments),
        };
        let pending = self.pool.try_spawn(options.apply(job)).or_raise(py)?;
        Collector::add(collector, pending, Callee::Function(function.0.clone()))
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python<'_>, settings: Settings<'_>, output: &Output) -> PyResult<Self> {
        let preparation = Parcel::new(&settings.preparation.0, &settings.preparation.1, true)?;
        let queue = output.queue.clone();
        let mut builder = Cluster::builder()
            .name(settings.name)
            .program(settings.python)
            .args(settings.arguments)
            .__in_interpreter(settings.local_environment)
            .init(tasks::prepare::job(preparation, output.number))
            .on_output(move |line| queue.push_line(line))
            .queue_limit(QUEUE_LIMIT)
            // Python code cannot see that it has been told to stop.
            .cancel_grace(Duration::ZERO)
            .standby(settings.standby)
            .connect_all(settings.hosts.iter().flat_map(|it| it.get().0.clone()));
        if let Some(workers) = settings.workers {
            builder = builder.workers(workers);
        }
        if let Some(jobs) = settings.max_tasks_per_child {
            builder = builder.recycle_after(jobs);
        }
        let cluster = interruptibly(py, || builder.start())?.or_raise(py)?;
        let pool = cluster.pool();
        Ok(Self { cluster: Arc::new(cluster), pool, signalled: Mutex::default() })
    }

    fn worker_count(&self) -> usize {
        self.cluster.workers().len()
    }

    fn submit(
        &self,
        collector: &Bound<'_, Collector>,
        options: &Options,
        function: &Function,
        positional: &Bound<'_, PyAny>,
        keywords: Option<&Bound<'_, PyDict>>,
        dumps: &Bound<'_, PyAny>,
    ) -> PyResult<Call> {
        let arguments = Arguments::pack(positional, keywords, dumps, options.retries > 0)?;
        self.spawn((collector, options), function, arguments)
    }

    fn submit_each(
        &self,
        collector: &Bound<'_, Collector>,
        options: &Options,
        function: &Function,
        items: Bound<'_, PyIterator>,
        dumps: &Bound<'_, PyAny>,
        append: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = items.py();
        for item in items {
            py.check_signals()?;
            match Arguments::pack(&item?, None, dumps, options.retries > 0) {
                Ok(arguments) => {
                    append.call1((self.spawn((collector, options), function, arguments)?,))?
                }
                Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                    append.call1((error.into_value(py),))?
                }
                Err(interrupt) => return Err(interrupt),
            };
        }
        Ok(())
    }

    fn create(
        &self,
        options: &Options,
        restarts: u32,
        name: String,
        positional: &Bound<'_, PyAny>,
        keywords: &Bound<'_, PyDict>,
        dumps: &Bound<'_, PyAny>,
    ) -> PyResult<Actor> {
        let arguments = Arguments::pack(positional, Some(keywords), dumps, restarts > 0)?;
        let (py, pool, timeout) = (dumps.py(), self.pool.clone(), options.timeout);
        let class = name.clone();
        let create = move || {
            let new = ObjectActor::new(class, arguments).alone().restart(restarts);
            pool.create(timeout.into_iter().fold(new, |it, time| it.timeout(time)))
        };
        let handle = interruptibly(py, create)?
            .or_else(|error| Err(PyErr::from_value(exception_for(py, &error, Some(&name))?)))?;
        Ok(Actor { handle })
    }

    fn signal_workers(&self, py: Python<'_>, signal: i32) -> PyResult<()> {
        let signal =
            Signal::from_named_raw(signal).ok_or(PyValueError::new_err("no such signal"))?;
        let (changes, mut dying) = (self.cluster.subscribe(), Vec::new());
        py.detach(|| {
            for worker in self.cluster.__every_worker() {
                let pid = Pid::from_raw(worker.pid() as i32).filter(|_| worker.is_local());
                match pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
                    // While the worker is alive, that number has not been given to another process.
                    Some(pidfd) if worker.is_alive() => {
                        let _ = pidfd_send_signal(pidfd, signal);
                        dying.push(worker.id());
                    }
                    _ => _ = worker.interrupt(),
                }
            }
        });
        *lock(&self.signalled) = Some((dying, changes));
        Ok(())
    }

    fn flush_output(&self, py: Python<'_>) {
        py.detach(|| self.cluster.flush_output());
    }

    fn shut_down(&self, py: Python<'_>) -> PyResult<()> {
        let shut_down = || {
            // A worker that dies during a shutdown is warned of, but these are meant to.
            let (signalled, began) = (lock(&self.signalled).take(), Instant::now());
            if let Some((mut dying, changes)) = signalled {
                while !dying.is_empty()
                    && let Ok(change) =
                        changes.recv_timeout(DEATH_WAIT.saturating_sub(began.elapsed()))
                {
                    if let Membership::Died(id, _) | Membership::Left(id) = change {
                        dying.retain(|&it| it != id);
                    }
                }
            }
            self.cluster.shutdown()
        };
        py.detach(shut_down).or_raise(py)
    }
}
