//! Runs the stages and jobs of a Rust program, which `ringleader::python` describes.
//!
//! The layout of a buffer does not depend on its elements, that of a `Serde<T>` is a `Vec<u8>`'s, and a
//! single value's is that of a pair with `()`. So sixteen types stand for all that can come.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{ffi, intern};
use ringleader::__private::{Interpreter, Payload, Results, decode_owned, reply};
use ringleader::rkyv::with::Identity;
use ringleader::{Buffer, BufferMut, Error, Result};
use ringleader_shm::lock;

use crate::block::{Access, Block, export, find_shared};
use crate::errors::OrRaise;
use crate::worker;

pub const INTERPRETER: Interpreter = Interpreter { load, staged, run };

/// That of this worker's stage.
static SIGNATURE: Mutex<String> = Mutex::new(String::new());

/// A `BufferMut` as a Python buffer.
#[pyclass(frozen)]
struct Loan {
    buffer: Arc<BufferMut<u8>>,
    address: usize,
}

#[pymethods]
impl Loan {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = this.get().address..this.get().address + this.get().buffer.len();
        // SAFETY: `view` is CPython's, and the loan keeps the buffer, which is writable.
        unsafe { export(this.as_any(), view, flags, bytes, true) }
    }
}

/// The `BufferMut`s that a call has been given.
type Loans = Vec<Arc<BufferMut<u8>>>;

trait Erased: Sized {
    fn into_python<'py>(self, py: Python<'py>, loans: &mut Loans) -> PyResult<Bound<'py, PyAny>>;
    /// `value` is what `_rust.py` has made of a result: bytes, or an array of bytes.
    fn from_python(value: Bound<'_, PyAny>, loans: &mut Loans) -> PyResult<Self>;
}

impl Erased for () {
    fn into_python<'py>(self, py: Python<'py>, _: &mut Loans) -> PyResult<Bound<'py, PyAny>> {
        Ok(py.None().into_bound(py))
    }

    fn from_python(_: Bound<'_, PyAny>, _: &mut Loans) -> PyResult<Self> {
        Ok(())
    }
}

impl Erased for Vec<u8> {
    fn into_python<'py>(self, py: Python<'py>, _: &mut Loans) -> PyResult<Bound<'py, PyAny>> {
        Ok(PyBytes::new(py, &self).into_any())
    }

    fn from_python(value: Bound<'_, PyAny>, _: &mut Loans) -> PyResult<Self> {
        Ok(value.cast::<PyBytes>()?.as_bytes().to_vec())
    }
}

impl Erased for Buffer<u8> {
    fn into_python<'py>(self, py: Python<'py>, _: &mut Loans) -> PyResult<Bound<'py, PyAny>> {
        Ok(Bound::new(py, Block::new(self, Access::ReadOnly).or_raise(py)?)?.into_any())
    }

    fn from_python(value: Bound<'_, PyAny>, loans: &mut Loans) -> PyResult<Self> {
        let len = value.len()?;
        let is_within = |(block, offset): &(Block, usize)| {
            block.access == Access::ReadOnly && offset + len <= block.buffer.len()
        };
        match find_shared(&value)?.filter(is_within) {
            Some((block, offset)) => Ok(block.buffer.slice(offset..offset + len)),
            None => BufferMut::from_python(value, loans).map(BufferMut::freeze),
        }
    }
}

impl Erased for BufferMut<u8> {
    fn into_python<'py>(
        mut self,
        py: Python<'py>,
        loans: &mut Loans,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (address, buffer) = (self.as_mut_ptr().expose_provenance(), Arc::new(self));
        loans.push(buffer.clone());
        Ok(Bound::new(py, Loan { buffer, address })?.into_any())
    }

    /// An argument goes on without a copy, unless Python has kept a way to write to it.
    fn from_python(value: Bound<'_, PyAny>, loans: &mut Loans) -> PyResult<Self> {
        let (py, bytes) = (value.py(), PyBuffer::<u8>::get(&value)?);
        let place = (bytes.buf_ptr().addr(), bytes.len_bytes());
        let Some(at) = loans.iter().position(|it| (it.as_ptr().addr(), it.len()) == place) else {
            let mut copy = BufferMut::for_overwrite(place.1).or_raise(py)?;
            return bytes.copy_to_slice(py, &mut copy).map(|()| copy);
        };
        drop((bytes, value));
        Arc::try_unwrap(loans.swap_remove(at)).or_else(|it| BufferMut::from_slice(&it)).or_raise(py)
    }
}

/// Evaluates `$body` with `$erased` as the type that the word `$layout` stands for.
macro_rules! with_type {
    ($layout:expr, $erased:ident => $body:expr) => {
        match $layout.split(':').next() {
            Some("buffer") => {
                type $erased = Buffer<u8>;
                $body
            }
            Some("mutable") => {
                type $erased = BufferMut<u8>;
                $body
            }
            Some("serde") => {
                type $erased = Vec<u8>;
                $body
            }
            _ => {
                type $erased = ();
                $body
            }
        }
    };
}

/// The two words of the argument's layout (0), or of the result's (1).
fn layout(signature: &str, place: usize) -> (&str, &str) {
    let words = signature.split(' ').nth(place).unwrap_or_default();
    words.split_once(',').unwrap_or((words, "unit"))
}

fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "ringleader._rust"))
}

fn failure(py: Python<'_>, error: PyErr) -> Error {
    Error::failed(worker::describe(py, error).trim_end())
}

fn load(signature: &str) -> Result<()> {
    signature.clone_into(&mut lock(&SIGNATURE));
    Python::attach(|py| {
        let load = || module(py)?.call_method1("load", (signature,));
        load().map(drop).map_err(|error| failure(py, error))
    })
}

type Pair<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

fn call<'py>(
    py: Python<'py>,
    signature: &str,
    (first, second): (impl Erased, impl Erased),
    loans: &mut Loans,
) -> PyResult<Pair<'py>> {
    let arguments = (signature, first.into_python(py, loans)?, second.into_python(py, loans)?);
    module(py)?.call_method1(intern!(py, "call"), arguments)?.extract()
}

fn convert<A: Erased, B: Erased>(
    py: Python<'_>,
    returned: PyResult<Pair<'_>>,
    loans: &mut Loans,
) -> Result<(A, B)> {
    let convert = |(a, b)| Ok((A::from_python(a, loans)?, B::from_python(b, loans)?));
    returned.and_then(convert).map_err(|error| failure(py, error))
}

/// Gives the result of the function that `$signature` names to `$output`. `$trailer` is the type
/// that follows the argument in `$payload`.
macro_rules! answer {
    ($signature:expr, $payload:expr, $trailer:ty, |$value:ident| $output:expr) => {
        Python::attach(|py| {
            worker::show_running($signature.splitn(3, ' ').last().unwrap_or_default());
            let (argument, result) = (layout($signature, 0), layout($signature, 1));
            let loans = &mut Loans::new();
            let returned = with_type!(argument.0, A => with_type!(argument.1, B => {
                let (pair, _) = decode_owned::<((A, B), $trailer), Identity>($payload)?;
                call(py, $signature, pair, loans)
            }));
            with_type!(result.0, A => with_type!(result.1, B => {
                let $value = convert::<A, B>(py, returned, loans)?;
                $output
            }))
        })
    };
}

fn staged(payload: &mut Payload, results: &mut Results) -> Result<()> {
    let signature = &lock(&SIGNATURE).clone();
    answer!(signature, payload, (), |value| results.push::<_, Identity>(value))
}

fn run(payload: &mut Payload, result: &mut Payload) -> Result<()> {
    // An archive's root is at its end, so the last field can be read as if it were the whole.
    let signature = &decode_owned::<String, Identity>(payload)?;
    answer!(signature, payload, String, |value| reply::<_, Identity>(value, result))
}
