//! A Python object as an actor.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringleader::actor;

use crate::call::{Call, Callee, Collector};
use crate::options::Options;
use crate::parcel::Arguments;
use crate::reply::Reply;
use crate::worker;

pub struct Object {
    /// If the constructor has raised, the first call gets that reply.
    instance: Result<Py<PyAny>, Option<Reply>>,
}

#[actor]
impl Object {
    /// `arguments` begin with the class.
    pub fn new(name: String, arguments: Arguments) -> Result<Self, String> {
        worker::show_running(&name);
        Python::attach(|py| {
            let construct = || arguments.pass_to(&py.import("operator")?.getattr("call")?);
            let instance = match construct() {
                Ok(instance) => Ok(instance.unbind()),
                Err(error) => Err(Some(Reply::of(py, Err(error))?)),
            };
            Ok(Self { instance })
        })
    }

    /// `name` is `Class.method`. With no method it only reports how the constructor has ended.
    pub fn call(&mut self, name: &str, arguments: Arguments) -> Result<Reply, String> {
        let instance = match &mut self.instance {
            Ok(instance) => instance,
            Err(reply) => return reply.take().ok_or("the actor's constructor has failed".into()),
        };
        worker::show_running(name);
        Python::attach(|py| {
            let outcome = match name.rsplit_once('.') {
                Some((_, method)) => {
                    instance.bind(py).getattr(method).and_then(|it| arguments.pass_to(&it))
                }
                None => Ok(py.None().into_bound(py)),
            };
            Reply::of(py, outcome)
        })
    }
}

/// Otherwise the object would go only when Python next runs.
impl Drop for Object {
    fn drop(&mut self) {
        Python::attach(|_| drop(std::mem::replace(&mut self.instance, Err(None))));
    }
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Actor {
    pub handle: ObjectActor,
}

#[pymethods]
impl Actor {
    fn call(
        &self,
        collector: &Bound<'_, Collector>,
        options: &Options,
        name: &str,
        positional: &Bound<'_, PyAny>,
        keywords: &Bound<'_, PyDict>,
        dumps: &Bound<'_, PyAny>,
    ) -> PyResult<Call> {
        let arguments = Arguments::pack(positional, Some(keywords), dumps, false)?;
        let method = self.handle.call(name, arguments);
        let method = options.timeout.into_iter().fold(method, |it, time| it.timeout(time));
        // It waits if the actor is being restarted.
        let pending = collector.py().detach(|| method.spawn());
        Collector::add(collector, pending, Callee::Method(name.into()))
    }
}
