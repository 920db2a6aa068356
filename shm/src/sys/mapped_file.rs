//! An ordinary file, read in place.

use std::fs::File;
use std::io;
use std::ops::Deref;

use memmap2::Mmap;

/// The bytes of a file that nobody changes.
#[derive(Debug)]
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps all of it. The file must not change for as long as the result exists.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: whoever names a file as an artifact promises to leave it alone while it is in use,
        // and a bridge never writes to a file of its store that has its name.
        unsafe { Mmap::map(file) }.map(Self)
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
