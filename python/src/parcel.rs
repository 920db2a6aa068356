//! A Python value on its way to another process.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use ringleader::{Buffer, Context};

use crate::actor::{Actor, ObjectActor};
use crate::block::{Access, Block};
use crate::errors::OrRaise;

/// It takes no more room in an archive than a `Vec` does.
const TINY: usize = 23;
/// The opcode that is followed by eight bytes of length.
const FRAME: u8 = 0x95;
/// A longer pickle goes in a buffer of its own, where it is read in place.
const LONGEST_INLINE: usize = 1536;
/// How many objects are looked at to see whether a value is plain. A larger value does not notice the
/// cost of the full pickler.
const PLAIN_OBJECTS: usize = 64;

#[ringleader::data]
#[derive(Clone)]
pub enum Parcel {
    /// The opcodes of a pickle, and then zeros. A job or a reply with this needs no allocation.
    Tiny([u8; TINY]),
    /// A pickle with nothing beside it.
    Short(Vec<u8>),
    Long(Box<Contents>),
}

#[ringleader::data]
#[derive(Clone)]
pub struct Contents {
    pickle: Pickle,
    parts: Vec<Part>,
    /// It may be opened more than once, so each reader must copy its private blocks.
    is_reused: bool,
}

#[ringleader::data]
#[derive(Clone)]
pub enum Pickle {
    Inline(Vec<u8>),
    Large(Buffer<u8>),
}

/// What travels beside a pickle, as one of its out-of-band buffers.
#[ringleader::data]
#[derive(Clone)]
pub enum Part {
    /// With the offset and the length of its window.
    Block(Buffer<u8>, Access, usize, usize),
    Actor(ObjectActor),
}

/// Whether it consists of few objects, all of the built-in types that any pickler treats alike.
fn is_plain(value: &Bound<'_, PyAny>, budget: &mut usize) -> bool {
    let Some(left) = budget.checked_sub(1) else { return false };
    *budget = left;
    if value.is_exact_instance_of::<PyInt>() {
        true
    } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter().all(|it| is_plain(&it, budget))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().all(|it| is_plain(&it, budget))
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        dict.iter().all(|(key, it)| is_plain(&key, budget) && is_plain(&it, budget))
    } else {
        value.is_none()
            || value.is_exact_instance_of::<PyFloat>()
            || value.is_exact_instance_of::<PyString>()
            || value.is_exact_instance_of::<PyBool>()
            || value.is_exact_instance_of::<PyBytes>()
    }
}

impl Parcel {
    /// `dumps` gives a pickle and its parts. Plain values are pickled without it.
    pub fn pack(
        value: &Bound<'_, PyAny>,
        dumps: &Bound<'_, PyAny>,
        is_reused: bool,
    ) -> PyResult<Self> {
        static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if is_plain(value, &mut { PLAIN_OBJECTS }) {
            let pickle = DUMPS.import(value.py(), "pickle", "dumps")?.call1((value,))?;
            let pickle = pickle.cast::<PyBytes>()?;
            return Self::tiny(pickle.as_bytes())
                .map_or_else(|| Self::new(pickle, &[], is_reused), Ok);
        }
        let (pickle, parts): (Bound<'_, PyBytes>, Vec<_>) = dumps.call1((value,))?.extract()?;
        Self::new(&pickle, &parts, is_reused)
    }

    /// A plain value can be read without the protocol's number and the length of its frame. What follows
    /// the last opcode is ignored.
    fn tiny(pickle: &[u8]) -> Option<Self> {
        let opcodes = match pickle.get(2..)? {
            [FRAME, rest @ ..] => rest.get(8..)?,
            unframed => unframed,
        };
        let mut padded = [0; TINY];
        padded.get_mut(..opcodes.len())?.copy_from_slice(opcodes);
        Some(Self::Tiny(padded))
    }

    pub fn new(
        pickle: &Bound<'_, PyBytes>,
        parts: &[Bound<'_, PyAny>],
        is_reused: bool,
    ) -> PyResult<Self> {
        let part = |part: &Bound<'_, PyAny>| match part.cast::<Block>().map(Bound::get) {
            Ok(Block { buffer, access, window, .. }) => {
                Ok(Part::Block(buffer.clone(), *access, window.start, window.len()))
            }
            Err(_) => Ok(Part::Actor(part.cast::<Actor>()?.get().handle.clone())),
        };
        let pickle = match pickle.as_bytes() {
            long if long.len() > LONGEST_INLINE => {
                Pickle::Large(Buffer::from_slice(long).or_raise(pickle.py())?)
            }
            short if parts.is_empty() => return Ok(Self::Short(short.to_vec())),
            short => Pickle::Inline(short.to_vec()),
        };
        let parts = parts.iter().map(part).collect::<PyResult<_>>()?;
        Ok(Self::Long(Box::new(Contents { pickle, parts, is_reused })))
    }

    /// For a worker, whose caller may be on another host. That would get a copy, and miss the writes.
    pub fn check_host(&self) -> PyResult<()> {
        let is_far = || Context::current().caller().is_ok_and(|it| !it.is_local());
        let is_written = |part: &Part| matches!(part, Part::Block(_, Access::Writable, ..));
        if matches!(self, Self::Long(it) if it.parts.iter().any(is_written)) && is_far() {
            return Err(PyValueError::new_err(
                "an array of `ringleader.empty` cannot go to another host, which does not share \
                 its memory: pass a copy, or use `ringleader.share`",
            ));
        }
        Ok(())
    }

    pub fn open<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let loads = LOADS.import(py, "pickle", "loads")?;
        let Contents { pickle, parts, is_reused } = match self {
            Self::Tiny(pickle) => return loads.call1((PyBytes::new(py, pickle),)),
            Self::Short(pickle) => return loads.call1((PyBytes::new(py, pickle),)),
            Self::Long(contents) => &**contents,
        };
        let block = |buffer: &Buffer<u8>, access, offset, len| {
            let buffer = match access == Access::Private && *is_reused {
                true => py.detach(|| Buffer::from_slice(buffer)).or_raise(py)?,
                false => buffer.clone(),
            };
            Bound::new(py, Block::new(buffer, access).or_raise(py)?.narrowed(offset, len)?)
                .map(Bound::into_any)
        };
        let pickle = match pickle {
            Pickle::Inline(bytes) => PyBytes::new(py, bytes).into_any(),
            Pickle::Large(buffer) => block(buffer, Access::ReadOnly, 0, buffer.len())?,
        };
        let parts = parts.iter().map(|part| match part {
            &Part::Block(ref buffer, access, offset, len) => block(buffer, access, offset, len),
            Part::Actor(handle) => Ok(Bound::new(py, Actor { handle: handle.clone() })?.into_any()),
        });
        let keywords = PyDict::new(py);
        keywords.set_item("buffers", parts.collect::<PyResult<Vec<_>>>()?)?;
        loads.call((pickle,), Some(&keywords))
    }
}

/// The arguments of one call.
#[ringleader::data]
pub struct Arguments {
    /// A tuple; or with keywords, a pair of that and a dict.
    parcel: Parcel,
    has_keywords: bool,
}

impl Arguments {
    pub fn pack(
        positional: &Bound<'_, PyAny>,
        keywords: Option<&Bound<'_, PyDict>>,
        dumps: &Bound<'_, PyAny>,
        is_reused: bool,
    ) -> PyResult<Self> {
        let keywords = keywords.filter(|it| !it.is_empty());
        let value = match keywords {
            Some(it) => &(positional, it).into_pyobject(it.py())?.into_any(),
            None => positional,
        };
        Ok(Self {
            parcel: Parcel::pack(value, dumps, is_reused)?,
            has_keywords: keywords.is_some(),
        })
    }

    pub fn pass_to<'py>(self, function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.parcel.check_host()?;
        let arguments = self.parcel.open(function.py())?;
        if !self.has_keywords {
            return function.call1(arguments.cast_into::<PyTuple>()?);
        }
        let (positional, keywords): (Bound<'_, PyTuple>, Bound<'_, PyDict>) =
            arguments.extract()?;
        function.call(positional, Some(&keywords))
    }
}
