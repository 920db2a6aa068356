//! What the host's `sh` is given on its stdin. No value of the user's is ever outside single quotes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::marks::MARK;
use super::{ADDRESS_VARIABLE, ON_STDIO, Plan, STORE_VARIABLE};
use crate::key::random;
use crate::store::{ARRIVING, FILES};
use crate::wares::Ware;
use crate::{Error, Result};

const DEFAULT_STORE: &str = r#""${XDG_CACHE_HOME:-${HOME:?}/.cache}/ringleader""#;

/// A copy appears by a rename, so one of the right length is whole.
const FETCH: &str = r#"
is_whole() { [ -x "$1" ] && [ "$(wc -c < "$1")" -eq "$len" ]; }
if ! is_whole "$program"; then
    (umask 077 && mkdir -p "${program%/*}") || exit
    [ -e "$loader" ] && loader=yes || loader=no
    echo "$mark needs $(uname -m) $loader $(getconf GNU_LIBC_VERSION 2>/dev/null)"
    head -c "$len" > "$partial" && chmod 500 "$partial" && is_whole "$partial" &&
        { is_whole "$program" || mv -f "$partial" "$program"; }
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

    fn text(&mut self, text: impl AsRef<OsStr>) -> &mut Self {
        let parts: Vec<_> = text.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
        self.code("'").0.extend(parts.join(&br"'\''"[..]));
        self.code("'")
    }

    /// It cannot be taken for an option or be looked up, and `~/` is the home folder.
    fn path(&mut self, path: &OsStr) -> &mut Self {
        match path.as_bytes() {
            [b'/', ..] => self.text(path),
            [b'~'] => self.code(r#""$HOME""#),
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
pub(super) fn write(plan: &Plan, copy: Option<&Ware>, arguments: &[OsString]) -> Result<Vec<u8>> {
    let mut script = Script::default();
    script.code("{\n");
    if let Some(folder) = &plan.folder {
        script.code("cd ").path(folder).code(" || exit\n");
    }
    match &plan.store {
        Some(store) => script.code("store=").path(store),
        None if copy.is_some() => script.code("store=").code(DEFAULT_STORE),
        None => script.code("store=").code(&DEFAULT_STORE.replace(":?", "")),
    };
    if let Some(Ware { digest, len, runtime, .. }) = copy {
        let (name, nonce) = (blake3::Hash::from(*digest), u64::from_le_bytes(random()?));
        script.code(&format!("\nprogram=$store/{FILES}/{name} partial=$store/{ARRIVING}{nonce:x}"));
        script.code(&format!(" len={len} mark=")).text(MARK).code(" loader=");
        script.text(runtime.clone()?.loader().unwrap_or("/")).code(FETCH);
    }
    if let Some(program) = &plan.program {
        script.code("\nprogram=").path(program).code("\n");
    }
    // The user's variables come last, so that they cannot disturb the script's own.
    script.code(&format!(
        "export {ADDRESS_VARIABLE}={ON_STDIO} {STORE_VARIABLE}=\"$store\"\nset -- \"$program\""
    ));
    for argument in arguments {
        script.code(" ").text(argument);
    }
    for (name, value) in &plan.environment {
        if !is_name(name) {
            return Err(Error::invalid(format!("{name:?} cannot name a variable of a shell")));
        }
        script.code("\nexport ").text(name).code("=").text(value);
    }
    script.code("\nexec \"$@\"\n}\n");
    match script.0.contains(&0) {
        true => Err(Error::invalid("a path, an argument or a variable contains a NUL byte")),
        false => Ok(script.0),
    }
}
