//! Finds the identifier that the linker gave this executable.

use std::ffi::{c_int, c_void};
use std::slice;

use elf::endian::NativeEndian;
use elf::file::Class;
use elf::note::{Note, NoteIterator};

/// The GNU build id of the running executable, if it was linked with one.
pub fn gnu_build_id() -> Option<Vec<u8>> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of a loaded object, whose note segments
        // are mapped, and `out` is the variable below.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let mut notes = headers.iter().filter(|header| header.p_type == libc::PT_NOTE);
            *out.cast::<Option<Vec<u8>>>() = notes.find_map(|header| {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const u8;
                find_build_id(
                    slice::from_raw_parts(start, header.p_memsz as usize),
                    header.p_align as usize,
                )
            });
        }
        // The first object is the executable.
        1
    }
    let mut found: Option<Vec<u8>> = None;
    // SAFETY: `visit` has the right signature, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

fn find_build_id(notes: &[u8], align: usize) -> Option<Vec<u8>> {
    NoteIterator::new(NativeEndian, Class::ELF64, align.max(4), notes).find_map(|note| match note {
        Note::GnuBuildId(id) => Some(id.0.to_vec()),
        _ => None,
    })
}
