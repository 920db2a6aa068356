//! An unsupported signature is a compile error that points at its cause and says what to write.

#[path = "../support/watchdog.rs"]
mod watchdog;

/// The files in `ui/compiler` hold this compiler's wording around ours.
const RECORDED_WITH: &str = "rustc 1.95.";

#[test]
fn unsupported_signatures_are_explained() {
    // It compiles the dependencies anew, which the usual watchdog does not allow for.
    watchdog::watchdog_for(std::time::Duration::from_secs(1200));
    let cases = trybuild::TestCases::new();
    cases.compile_fail("ui/*.rs");
    // With a case that passes, all are built and not only checked. Some errors come no earlier.
    cases.pass("ui/passing/*.rs");
    let version = std::process::Command::new("rustc").arg("--version").output().unwrap().stdout;
    if version.starts_with(RECORDED_WITH.as_bytes()) {
        cases.compile_fail("ui/compiler/*.rs");
    }
}

/// No two cases in one of these files have the same cause.
#[test]
fn the_compiler_gives_no_error_twice() {
    for name in ["calls", "captures", "fields", "types"] {
        let text = std::fs::read_to_string(format!("ui/compiler/{name}.stderr")).unwrap();
        let errors: Vec<_> = text.lines().filter(|it| it.starts_with("error")).collect();
        let distinct: std::collections::HashSet<_> = errors.iter().collect();
        assert!(!errors.is_empty() && distinct.len() == errors.len(), "{name}: {errors:#?}");
    }
}
