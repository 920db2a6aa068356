//! Finds the identifier that the linker gave this executable.

use std::ffi::{c_int, c_void};
use std::slice;

const NT_GNU_BUILD_ID: usize = 3;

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
                find_build_id(slice::from_raw_parts(start, header.p_memsz as usize))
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

fn find_build_id(mut notes: &[u8]) -> Option<Vec<u8>> {
    loop {
        let field = |at| Some(u32::from_le_bytes(*notes.get(at..)?.first_chunk()?) as usize);
        let (name_len, value_len, kind) = (field(0)?, field(4)?, field(8)?);
        let value_at = 12 + name_len.next_multiple_of(4);
        if kind == NT_GNU_BUILD_ID && notes.get(12..12 + name_len)? == b"GNU\0" {
            return notes.get(value_at..value_at + value_len).map(<[u8]>::to_vec);
        }
        notes = notes.get(value_at + value_len.next_multiple_of(4)..)?;
    }
}
