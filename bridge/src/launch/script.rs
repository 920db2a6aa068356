//! What the host's `sh` is given on its stdin. No value of the user's gets there unquoted.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::marks::MARK;
use super::{ADDRESS_VARIABLE, ON_STDIO, Plan, STORE_VARIABLE};
use crate::artifact_cache::CachedArtifact;
use crate::key::random;
use crate::store::{ARRIVING, FILES};
use crate::{Error, Result};

const DEFAULT_STORE: &str = r#""${XDG_CACHE_HOME:-${HOME:?}/.cache}/ringleader""#;

/// A copy gets its name only when it is whole, so its length is enough to check.
///
/// Running an empty file shows, before anything is copied, whether the store allows programs. The
/// name is given with a link, which never replaces a file: on NFS that would break the program for
/// the other hosts that are running it. `mv` is for a damaged copy, or a file system without links.
const FETCH: &str = r#"
is_whole() { [ -x "$1" ] && [ "$(wc -c < "$1")" -eq "$len" ]; }
fail() { rm -f "$partial"; printf 'ringleader: the store %s %s\n' "$store" "$1" >&2; exit 1; }
other='name another folder with the setting `store`, or with XDG_CACHE_HOME on this host'
if ! is_whole "$program"; then
    (umask 077 && mkdir -p "${program%/*}" && : > "$partial" && chmod 700 "$partial") ||
        fail "cannot be written; $other"
    "$partial" < /dev/null 2> /dev/null ||
        fail "does not let programs run, as on a file system that is mounted noexec; $other"
    [ -e "$loader" ] && loader=yes || loader=no
    echo "$mark needs $(uname -m) $loader $(getconf GNU_LIBC_VERSION 2>/dev/null)"
    head -c "$len" > "$partial" && chmod 500 "$partial" && is_whole "$partial" && {
        ln "$partial" "$program" 2> /dev/null || is_whole "$program" || mv -f "$partial" "$program"
    } || fail "has not received the whole program"
    rm -f "$partial"
fi
"#;

#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    fn code(&mut self, code: &str) -> &mut Self {
        self.0.extend_from_slice(code.as_bytes());
        self
    }

    fn text(&mut self, text: impl AsRef<OsStr>) -> Result<&mut Self> {
        let quoted = shlex::bytes::try_quote(text.as_ref().as_bytes())
            .map_err(|_| Error::invalid("a path, an argument or a variable contains a NUL byte"))?;
        self.0.extend_from_slice(&quoted);
        Ok(self)
    }

    /// It cannot be taken for an option or be looked up, and `~/` is the home folder.
    fn path(&mut self, path: &OsStr) -> Result<&mut Self> {
        match path.as_bytes() {
            [b'/', ..] => self.text(path),
            [b'~'] => Ok(self.code(r#""$HOME""#)),
            [b'~', b'/', rest @ ..] => self.code(r#""$HOME"/"#).text(OsStr::from_bytes(rest)),
            _ => self.code(r#""$PWD"/"#).text(path),
        }
    }
}

fn is_name(name: &OsStr) -> bool {
    let is_word = name.as_bytes().iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_word && name.as_bytes().first().is_some_and(|first| !first.is_ascii_digit())
}

/// It is one compound command, so the shell has read all of it before it runs any.
pub(super) fn write(
    plan: &Plan,
    copy: Option<&CachedArtifact>,
    arguments: &[OsString],
) -> Result<Vec<u8>> {
    let mut script = Script::default();
    script.code("{\n");
    if let Some(folder) = &plan.folder {
        script.code("cd ").path(folder)?.code(" || exit\n");
    }
    match &plan.store {
        Some(store) => script.code("store=").path(store)?,
        None if copy.is_some() => script.code("store=").code(DEFAULT_STORE),
        None => script.code("store=").code(&DEFAULT_STORE.replace(":?", "")),
    };
    if let Some(CachedArtifact { digest, len, runtime, .. }) = copy {
        let (name, nonce) = (blake3::Hash::from(*digest), u64::from_le_bytes(random()?));
        script.code(&format!("\nprogram=$store/{FILES}/{name} partial=$store/{ARRIVING}{nonce:x}"));
        script.code(&format!(" len={len} mark=")).text(MARK)?.code(" loader=");
        script.text(runtime.clone()?.loader().unwrap_or("/"))?.code(FETCH);
    }
    if let Some(program) = &plan.program {
        script.code("\nprogram=").path(program)?.code("\n");
    }
    // The user's variables come last, so that they cannot disturb the script's own.
    script.code(&format!(
        "export {ADDRESS_VARIABLE}={ON_STDIO} {STORE_VARIABLE}=\"$store\"\nset -- \"$program\""
    ));
    for argument in arguments {
        script.code(" ").text(argument)?;
    }
    for (name, value) in &plan.environment {
        if !is_name(name) {
            return Err(Error::invalid(format!("{name:?} cannot name a variable of a shell")));
        }
        script.code("\nexport ").text(name)?.code("=").text(value)?;
    }
    script.code("\nexec \"$@\"\n}\n");
    Ok(script.0)
}
