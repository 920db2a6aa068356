//! What a worker sends back for a call.

use pyo3::intern;
use pyo3::prelude::*;

use crate::parcel::Parcel;
use crate::{output, worker};

#[ringleader::data]
pub enum Reply {
    /// A result that has come with no output. Most do, so this archive is kept small.
    Quiet(Parcel),
    Full(Box<Report>),
}

#[ringleader::data]
pub struct Report {
    /// The result, or with a traceback the exception.
    pub value: Parcel,
    pub traceback: Option<String>,
    /// The call has printed or logged, which should show before its result does.
    pub has_output: bool,
}

impl Reply {
    /// It fails, with a text, only if not even an exception can be packed.
    pub fn of(py: Python<'_>, outcome: PyResult<Bound<'_, PyAny>>) -> Result<Self, String> {
        let pack = || {
            let module = worker::module(py)?;
            let dumps = module.getattr(intern!(py, "dump_result"))?;
            let value = outcome.and_then(|value| Parcel::pack(&value, &dumps, false));
            let error = match value.and_then(|it| it.check_host().map(|()| it)) {
                Ok(value) => return Ok((value, None)),
                Err(error) => error.into_value(py),
            };
            let (pickle, parts, traceback): (_, Vec<_>, _) =
                module.call_method1(intern!(py, "dump_exception"), (error,))?.extract()?;
            Ok((Parcel::new(&pickle, &parts, false)?, Some(traceback)))
        };
        let (value, traceback) = pack().map_err(|error| worker::describe(py, error))?;
        Ok(match (traceback, output::take_note()) {
            (None, false) => Self::Quiet(value),
            (traceback, has_output) => {
                Self::Full(Box::new(Report { value, traceback, has_output }))
            }
        })
    }
}
