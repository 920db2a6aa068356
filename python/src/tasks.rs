//! The tasks that prepare a worker and call functions in it.

use std::cell::RefCell;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringleader::rkyv::rancor::BoxedError;
use ringleader::{Archived, Context, Error, rkyv, task};

use crate::errors::OrRaise;
use crate::function::{Definition, look_up};
use crate::parcel::{Arguments, Parcel};
use crate::reply::Reply;
use crate::{output, worker};

#[task(name = "ringleader::python::call")]
pub fn call(definition: &Archived<Definition>, arguments: Arguments) -> Result<Reply, String> {
    let copy = || rkyv::deserialize::<_, BoxedError>(definition).map_err(Error::failed);
    run(definition.key.to_native(), copy, arguments)
}

/// The worker asks for the definition unless it has kept it.
#[task(name = "ringleader::python::call_by_key")]
pub fn call_by_key(key: u64, arguments: Arguments, context: &Context) -> Result<Reply, String> {
    run(key, || context.leader()?.call(look_up::job(key)), arguments)
}

thread_local! {
    /// The key and the function of the job before.
    static LATEST: RefCell<Option<(u64, Py<PyAny>)>> = const { RefCell::new(None) };
}

fn run(
    key: u64,
    definition: impl FnOnce() -> ringleader::Result<Definition> + Send,
    arguments: Arguments,
) -> Result<Reply, String> {
    Python::attach(|py| {
        let latest =
            LATEST.with_borrow(|it| Some(it.as_ref().filter(|it| it.0 == key)?.1.clone_ref(py)));
        let function = latest.map_or_else(|| load(py, key, definition), |it| Ok(it.into_bound(py)));
        Reply::of(py, function.and_then(|it| arguments.pass_to(&it)))
    })
}

fn load(
    py: Python<'_>,
    key: u64,
    definition: impl FnOnce() -> ringleader::Result<Definition> + Send,
) -> PyResult<Bound<'_, PyAny>> {
    drop(LATEST.take());
    let module = worker::module(py)?;
    let mut named = module.call_method1(intern!(py, "recall"), (key,))?;
    if named.is_none() {
        let Definition { name, parcel, .. } = py.detach(definition).or_raise(py)?;
        worker::show_running(&name);
        named = module.call_method1(intern!(py, "load_function"), (key, name, Opener(parcel)))?;
    }
    let (name, function): (PyBackedStr, Bound<'_, PyAny>) = named.extract()?;
    worker::show_running(&name);
    drop(LATEST.replace((key != 0).then(|| (key, function.clone().unbind()))));
    Ok(function)
}

/// Opens a parcel when Python calls it.
#[pyclass(frozen)]
struct Opener(Parcel);

#[pymethods]
impl Opener {
    fn __call__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.check_host()?;
        self.0.open(py)
    }
}

/// `output` is the number of the queue that the leader keeps for this worker's log records.
#[task(name = "ringleader::python::prepare")]
pub fn prepare(settings: Parcel, output: u64, context: &Context) -> Result<(), String> {
    let leader = context.leader().map_err(|error| error.to_string())?;
    let is_local = leader.is_local();
    output::send_logs_to(leader, output);
    worker::show_running("initializer");
    Python::attach(|py| {
        let prepare = || worker::module(py)?.call_method1("prepare", (Opener(settings), is_local));
        prepare().map(drop).map_err(|error| worker::describe(py, error))
    })
}
