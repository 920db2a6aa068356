//! Starts a child in another working folder than this process's.

use std::ffi::{CString, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::spawn::PosixSpawnFileActions;
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// This process's working folder at one moment.
#[derive(Debug, Clone)]
pub struct WorkingDir {
    path: PathBuf,
    /// Its device and inode.
    id: Option<(u64, u64)>,
}

impl WorkingDir {
    /// The present one.
    pub fn current() -> Self {
        // Unlike `.`, this needs no permission on the folder.
        let id = std::fs::metadata("/proc/self/cwd").ok().map(|it| (it.dev(), it.ino()));
        Self { path: std::env::current_dir().unwrap_or_default(), id }
    }

    fn is_current(&self) -> bool {
        Self::current().id == self.id
    }

    /// The path by which a child enters it. `None` if that no longer leads there, as after a rename
    /// or after giving up root, but this process is still inside, so that the child inherits it.
    fn path_for_child(&self) -> io::Result<Option<&Path>> {
        match std::fs::metadata(self.path.join(".")) {
            Ok(_) if self.path.is_absolute() => Ok(Some(&self.path)),
            _ if self.is_current() => Ok(None),
            _ => Err(io::Error::other(format!(
                "its working folder {:?} can no longer be entered",
                self.path
            ))),
        }
    }

    /// Calls `spawn` so that its child starts here, or in `folder`, which may be relative to this one.
    pub(super) fn spawn_in<T: Send>(
        &self,
        folder: Option<&Path>,
        spawn: impl FnOnce(PosixSpawnFileActions) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let base = match folder {
            Some(folder) if folder.is_absolute() => None,
            _ => self.path_for_child()?,
        };
        let (mut folders, mut actions) =
            (base.into_iter().chain(folder), PosixSpawnFileActions::init()?);
        if let Some(add_chdir) = AddChdir::find() {
            folders.try_for_each(|folder| add_chdir.call(&mut actions, folder))?;
            return spawn(actions);
        } else if folder.is_none() && self.is_current() {
            return spawn(actions);
        }
        let on_own_thread = || {
            // SAFETY: only this thread's working folder and umask become its own.
            unsafe { unshare_unsafe(UnshareFlags::FS) }?;
            folders.try_for_each(std::env::set_current_dir)?;
            spawn(PosixSpawnFileActions::init()?)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, on_own_thread)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// `posix_spawn_file_actions_addchdir_np`. It is looked up, since glibc has it only from 2.29 on.
struct AddChdir(unsafe extern "C" fn(*mut PosixSpawnFileActions, *const c_char) -> c_int);

impl AddChdir {
    fn find() -> Option<Self> {
        let name = c"posix_spawn_file_actions_addchdir_np";
        // SAFETY: the name is a C string, and a function of that name has this signature.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            (!address.is_null()).then(|| {
                Self(std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn(_, _) -> _>(
                    address,
                ))
            })
        }
    }

    fn call(&self, actions: &mut PosixSpawnFileActions, folder: &Path) -> io::Result<()> {
        const _: () = assert!(
            size_of::<PosixSpawnFileActions>() == size_of::<libc::posix_spawn_file_actions_t>()
        );
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        // SAFETY: the type is a transparent wrapper of the initialised C object, which copies the path.
        match unsafe { self.0(actions, folder.as_ptr()) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}
