//! Shared memory as a Python buffer.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use ringleader::{__private, Buffer, BufferMut, Result};
use ringleader_shm::lock;
use ringleader_shm::sys::PerProcess;

use crate::errors::OrRaise;

/// Who may write to a block.
///
/// All travel as a `Buffer`, also those that are written to. A `BufferMut` would rule out retries and
/// a second holder, and Python reaches the bytes only through raw pointers.
#[ringleader::data]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// It is a copy, made for one receiver.
    Private,
    /// Of `share`.
    ReadOnly,
    /// Of `empty`: all its holders write to the same bytes.
    Writable,
}

/// The blocks that are not private, by their addresses. One block can be here several times.
type SharedBlocks = BTreeMap<(usize, u64), (Buffer<u8>, Access)>;

static SHARED: PerProcess<Mutex<SharedBlocks>> = PerProcess::new();

#[pyclass(frozen, module = "ringleader._native")]
pub struct Block {
    pub buffer: Buffer<u8>,
    pub access: Access,
    /// The bytes that Python sees.
    pub window: Range<usize>,
    /// It stays readable in a forked child, where `buffer` does not.
    address: usize,
    serial: u64,
}

impl Block {
    pub fn new(buffer: Buffer<u8>, access: Access) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let address = match access {
            Access::ReadOnly => buffer.as_ptr().expose_provenance(),
            _ => __private::address_for_writing(&buffer)?.expose_provenance(),
        };
        let serial = SERIAL.fetch_add(1, Relaxed);
        if access != Access::Private && !buffer.is_empty() {
            lock(SHARED.get()).insert((address, serial), (buffer.clone(), access));
        }
        Ok(Self { window: 0..buffer.len(), buffer, access, address, serial })
    }

    pub fn narrowed(mut self, offset: usize, len: usize) -> PyResult<Self> {
        let end = offset.checked_add(len).filter(|&end| end <= self.window.len());
        self.window =
            offset..end.ok_or_else(|| PyValueError::new_err("it lies outside its block"))?;
        Ok(self)
    }
}

#[pymethods]
impl Block {
    #[staticmethod]
    fn allocate(py: Python<'_>, len: usize, zeroed: bool) -> PyResult<Self> {
        let allocate = if zeroed { BufferMut::zeroed } else { BufferMut::for_overwrite };
        py.detach(|| Self::new(allocate(len)?.freeze(), Access::Private)).or_raise(py)
    }

    fn shared(&self, py: Python<'_>, writable: bool) -> PyResult<Self> {
        let access = if writable { Access::Writable } else { Access::ReadOnly };
        Self::new(self.buffer.clone(), access).or_raise(py)
    }

    fn part(&self, py: Python<'_>, offset: usize, len: usize) -> PyResult<Self> {
        Self::new(self.buffer.clone(), self.access).or_raise(py)?.narrowed(offset, len)
    }

    #[getter]
    fn is_private(&self) -> bool {
        self.access == Access::Private
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let &Self { address, ref window, access, .. } = this.get();
        let bytes = address + window.start..address + window.end;
        // SAFETY: `view` is CPython's. The block keeps its bytes mapped, for writing unless it is read-only.
        unsafe { export(this.as_any(), view, flags, bytes, access != Access::ReadOnly) }
    }
}

/// Answers a request for a buffer with the bytes at these addresses.
///
/// # Safety
///
/// `view` and `flags` must be those of the request. The bytes must be mapped for as long as `owner` lives.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
    bytes: Range<usize>,
    is_writable: bool,
) -> PyResult<()> {
    let (start, len) = (std::ptr::with_exposed_provenance_mut(bytes.start), bytes.len() as isize);
    // SAFETY: as the caller promises. The view gets a reference to `owner`.
    let code = unsafe {
        ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, (!is_writable).into(), flags)
    };
    if code == 0 { Ok(()) } else { Err(PyErr::fetch(owner.py())) }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.access != Access::Private {
            lock(SHARED.get()).remove(&(self.address, self.serial));
        }
    }
}

/// The shared block that a buffer's first element lies in, and that element's offset.
#[pyfunction]
pub fn find_shared(object: &Bound<'_, PyAny>) -> PyResult<Option<(Block, usize)>> {
    if lock(SHARED.get()).is_empty() {
        return Ok(None);
    }
    let mut view = ffi::Py_buffer::new();
    // SAFETY: both pointers are valid, and a view that has been filled is released. It does not ask for
    // a format, which NumPy cannot give for dates.
    let address = unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut view, ffi::PyBUF_STRIDES) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let address = view.buf.addr();
        ffi::PyBuffer_Release(&raw mut view);
        address
    };
    let shared = lock(SHARED.get());
    let before = shared.range(..=(address, u64::MAX)).next_back();
    let found = before.map(|(&(start, _), it)| (it.clone(), address - start));
    drop(shared);
    let found = found.filter(|((buffer, _), offset)| *offset < buffer.len());
    let block = |((buffer, access), offset)| Block::new(buffer, access).map(|it| (it, offset));
    found.map(block).transpose().or_raise(object.py())
}
