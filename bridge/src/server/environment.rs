//! The environment that a bridge gives to its workers.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use crate::launch::{ADDRESS_VARIABLE, STORE_VARIABLE};

/// This process's environment with some changes.
pub(super) fn environment(changes: &[(OsString, Option<OsString>)]) -> Vec<OsString> {
    let mut variables: BTreeMap<_, _> =
        std::env::vars_os().map(|(name, it)| (name, Some(it))).collect();
    variables.extend(changes.iter().cloned());
    variables.retain(|name, _| name != ADDRESS_VARIABLE && name != STORE_VARIABLE);
    variables
        .into_iter()
        .filter_map(|(name, value)| Some([name, value?].join(OsStr::new("="))))
        .collect()
}
