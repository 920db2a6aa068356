//! A task's error or panic reaches its caller, and the worker lives on.

use std::error::Error as _;
use std::path::PathBuf;

use anyhow::Context as _;

use crate::common::*;

#[test]
fn an_error_comes_back_with_its_causes_and_its_backtrace() {
    #[task]
    fn load(path: &str) -> anyhow::Result<String> {
        std::fs::read_to_string(path).context("cannot load the settings")
    }
    let (_cluster, worker) = with_worker(builder(1).env("RUST_LIB_BACKTRACE", "1"));
    let parts = ["load` on worker 2", "cannot load the settings: No such file"];
    let error = fails(worker.call(load::job("/no/such/file")), ErrorKind::Failed, &parts);
    assert_eq!((error.worker(), error.exit_status()), (Some(worker.id()), None));
    let cause = error.source().unwrap();
    assert_eq!(cause.to_string(), "cannot load the settings");
    assert_mentions(cause.source().unwrap(), &["os error 2"]);
    assert_mentions(error.backtrace().unwrap(), &["load"]);
}

#[test]
fn any_error_that_can_be_boxed_will_do_under_any_name() {
    type Fallible<T> = Result<T, Box<dyn std::error::Error>>;
    #[task]
    fn aliased() -> Fallible<PathBuf> {
        Err("boxed".into())
    }
    #[task]
    fn sendable() -> Result<PathBuf, Box<dyn std::error::Error + Send + Sync>> {
        Err("boxed and sendable".into())
    }
    #[task]
    fn text() -> Result<PathBuf, &'static str> {
        Err("only text")
    }
    let (_cluster, worker) = one_worker();
    for (job, cause) in
        [(aliased::job(), "boxed"), (sendable::job(), "sendable"), (text::job(), "only text")]
    {
        fails(worker.call(job), ErrorKind::Failed, &[cause]);
    }
}

#[test]
fn a_typed_error_arrives_whole() {
    #[data]
    #[derive(Debug, PartialEq)]
    struct Odd(u8);
    #[task(typed_error)]
    fn half(n: u8) -> Result<u8, Odd> {
        if n.is_multiple_of(2) { Ok(n / 2) } else { Err(Odd(n)) }
    }
    #[task(typed_error)]
    fn reject(path: PathBuf) -> Result<(), PathBuf> {
        Err(path)
    }
    let (_cluster, worker) = one_worker();
    assert_eq!([4, 5].map(|n| worker.call(half::job(n)).unwrap()), [Ok(2), Err(Odd(5))]);
    assert_eq!(worker.call(reject::job("a".into())).unwrap(), Err("a".into()));
}

#[test]
fn a_panic_comes_back_with_its_place_and_its_backtrace() {
    #[task]
    fn divide(a: u8, b: u8) -> u8 {
        assert!(b != 0, "{a} over zero");
        a / b
    }
    let (_cluster, worker) = with_worker(builder(1).env_remove("RUST_BACKTRACE"));
    let error =
        fails(worker.call(divide::job(7, 0)), ErrorKind::Panicked, &["errors.rs:", "7 over zero"]);
    assert_mentions(error.backtrace().unwrap(), &["divide"]);
    assert_eq!(worker.call(divide::job(6, 2)).unwrap(), 3);
}

#[test]
fn an_error_gets_through_when_the_heap_has_no_room_for_it() {
    #[task]
    fn ramble() -> Result<(), String> {
        Err("so long ".repeat(10_000))
    }
    let (_cluster, worker) = with_worker(builder(1).heap_limit(0));
    fails(worker.call(ramble::job()), ErrorKind::Failed, &["so long so long"]);
}

#[test]
fn a_nested_error_keeps_its_origin_inside_any_wrapper() {
    #[task]
    fn refuse() -> Result<u64, &'static str> {
        Err("not today")
    }
    #[task]
    fn relay(
        other: Worker,
        crashes: bool,
        wrapper: &str,
    ) -> Result<u64, Box<dyn std::error::Error>> {
        other.call(if crashes { crash::job() } else { refuse::job() }).map_err(|it| match wrapper {
            "anyhow" => anyhow::Error::from(it).into(),
            "context" => anyhow::Error::from(it).context("while relaying").into(),
            "failed" => Error::failed(anyhow::Error::from(it)).into(),
            "io" => std::io::Error::other(it).into(),
            "arc" => std::sync::Arc::new(it).into(),
            _ => format!("only the text: {it}").into(),
        })
    }
    #[task]
    fn relay_with_anyhow(other: Worker) -> anyhow::Result<u64> {
        Ok(other.call(crash::job())?)
    }
    let (_cluster, [a, b]) = all_workers(builder(2).replace_dead_workers(false));
    let wrappers = ["anyhow", "context", "failed", "io", "arc"];
    for wrapper in wrappers {
        let error = fails(a.call(relay::job(b.clone(), false, wrapper)), ErrorKind::Failed, &[]);
        assert_eq!(error.origin().worker(), Some(b.id()), "{wrapper}");
        assert_eq!(error.to_string().matches("not today").count(), 1, "{error}");
    }
    let error = fails(a.call(relay_with_anyhow::job(b.clone())), ErrorKind::Failed, &[]);
    assert_eq!(error.origin().kind(), ErrorKind::WorkerDied);
    assert_eq!(signal_of(error.origin()), Some(libc::SIGABRT));
    for wrapper in wrappers {
        let error = a.call(relay::job(b.clone(), true, wrapper)).unwrap_err();
        assert_eq!(error.origin().kind(), ErrorKind::WorkerDied, "{wrapper}");
    }
    let error = a.call(relay::job(b, true, "text")).unwrap_err();
    assert_eq!(error.origin().worker(), Some(a.id()));
}
