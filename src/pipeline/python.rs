//! Python functions as stages and jobs.
//!
//! They run in Python processes, whose extension module has this library too and fills in
//! [`INTERPRETER`]. It knows no Rust types, so it is told how the argument and the result are laid out.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use rkyv::with::Identity;

use super::settings::Stage;
use crate::base::{Error, Result};
use crate::codec;
use crate::codec::buffer::{Buffer, BufferMut};
use crate::codec::foreign::Serde;
use crate::codec::parameters::{Owned, Travels};
use crate::task::registry::{Run, Staged, TaskId};
use crate::task::{Job, Task};

/// What a Python worker does for the tasks below.
pub struct Interpreter {
    /// Takes the signature of the stage's function.
    pub load: fn(&str) -> Result<()>,
    /// Calls that function on an item.
    pub staged: Staged,
    /// Its payload is a pair of the argument and a signature.
    pub run: Run,
}

/// Set only in a Python worker.
pub static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

fn interpreter() -> Result<&'static Interpreter> {
    let why = "the worker is not Python's: start its cluster with `ClusterBuilder::python`";
    INTERPRETER.get().ok_or_else(|| Error::invalid(why))
}

static CALL_ID: AtomicU64 = AtomicU64::new(0);
static CALL: Task = Task::new(
    TaskId::Named(&CALL_ID),
    || "ringleader::python",
    (file!(), 0, 0),
    "(Value, String) -> Value",
    |payload, reply| (interpreter()?.run)(payload, reply),
)
.staged(|payload, results| (interpreter()?.staged)(payload, results), None)
.without_parts();
crate::__link!(TASKS, &CALL);

#[crate::task(name = "ringleader::python::load")]
fn load(signature: &str) -> Result<()> {
    (interpreter()?.load)(signature)
}

/// What a Python function can be given, and can return.
///
/// | Rust | Python |
/// |---|---|
/// | [`Buffer<T>`] of numbers | a read-only NumPy array over the same memory |
/// | [`BufferMut<T>`] of numbers | a writable one |
/// | [`Serde<T>`] | dicts, lists, numbers, strings and `None` |
/// | `()` | no argument; any result |
/// | a pair of these | two arguments; a pair as the result |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to or from Python",
    note = "use a `Buffer` or a `BufferMut` of numbers, `Serde<T>` for any other value, or a pair of these"
)]
pub trait Value: Travels + sealed::Sealed {}

impl<T: Travels + sealed::Sealed> Value for T {}

mod sealed {
    pub trait Sealed {
        /// One word, or for a pair two with a comma between them.
        fn layout() -> String;
    }

    pub trait Single: Sealed {}
}

macro_rules! buffers_of {
    ($($element:ty => $dtype:literal),*) => {$(
        impl sealed::Single for Buffer<$element> {}
        impl sealed::Sealed for Buffer<$element> {
            fn layout() -> String {
                concat!("buffer:", $dtype).into()
            }
        }

        impl sealed::Single for BufferMut<$element> {}
        impl sealed::Sealed for BufferMut<$element> {
            fn layout() -> String {
                concat!("mutable:", $dtype).into()
            }
        }
    )*};
}

buffers_of!(
    u8 => "uint8", u16 => "uint16", u32 => "uint32", u64 => "uint64",
    i8 => "int8", i16 => "int16", i32 => "int32", i64 => "int64",
    f32 => "float32", f64 => "float64"
);

impl<T> sealed::Single for Serde<T> {}
impl<T> sealed::Sealed for Serde<T> {
    fn layout() -> String {
        "serde".into()
    }
}

impl sealed::Sealed for () {
    fn layout() -> String {
        "unit".into()
    }
}

impl<A: sealed::Single, B: sealed::Single> sealed::Sealed for (A, B) {
    fn layout() -> String {
        format!("{},{}", A::layout(), B::layout())
    }
}

fn signature<I: Value, O: Value>(function: &str) -> String {
    format!("{} {} {function}", I::layout(), O::layout())
}

/// A job that calls a Python function, for the pool of a cluster that was started with
/// [`ClusterBuilder::python`](crate::ClusterBuilder::python).
///
/// `function` is `path/to/file.py:name` or `package.module:name`. An exception makes the job fail, with
/// the traceback as its cause.
pub fn job<A: Value + Send, T: Value>(function: &str, argument: A) -> Job<'static, T>
where
    (A, String): Travels,
{
    let arguments = (argument, signature::<A, T>(function));
    Job::new(&CALL, codec::decode_owned::<T, Identity>, move |payload| {
        codec::encode::<Owned<(A, String), Identity>>(&arguments, payload)
    })
}

impl<I: Value, O: Value> Stage<I, O> {
    /// A stage that calls a Python function, which is named as for [`python::job`](crate::python::job).
    ///
    /// Its workers are Python processes on the leader's host, and run neither the cluster's init jobs
    /// nor its replayed broadcasts. They start from the interpreter that `RINGLEADER_PYTHON` names, or
    /// else from `python3`, which must have the package `ringleader`.
    ///
    /// It gives one result for each item, so it cannot filter, fan out, join or take a batch.
    pub fn python(function: &str) -> Self {
        let mut stage = super::glue::stage::<I, O, Identity>(&CALL, |item, payload| {
            codec::encode::<Owned<I, Identity>>(item, payload)
        });
        stage.settings.is_python = true;
        stage.settings.default_name = function.rsplit(':').next().unwrap_or(function).into();
        stage.init(load::job(signature::<I, O>(function)))
    }
}
