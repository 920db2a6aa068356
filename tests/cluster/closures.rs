//! Closures, generic tasks and shared values.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ringleader::rkyv::bytecheck::Verify;
use ringleader::rkyv::rancor::Fallible;
use ringleader::{Archived, Result, Shared, Travels, job, try_job};

use crate::common::*;

fn square(n: u64) -> u64 {
    n * n
}

#[test]
fn closures_and_functions_are_jobs() {
    let cluster = start(2);
    let (pool, gain) = (cluster.pool(), 6);
    assert_eq!(pool.call(job((gain, 7), |(gain, x): (u64, u64)| gain * x)).unwrap(), 42);
    assert_eq!(pool.call(job((gain, 7), |(gain, x): (u64, u64)| gain + x)).unwrap(), 13);
    assert_ne!(pool.call(job((), |()| std::process::id())).unwrap(), std::process::id());
    let squares = pool.map((1..=3).map(|n| job(n, square)));
    assert_eq!(squares.collect::<Result<Vec<_>>>().unwrap(), [1, 4, 9]);
    let kept = pool.keep(job("a b".to_owned(), |text| text.replace(' ', "-"))).unwrap();
    assert_eq!(pool.call(try_job(kept, |it| it.fetch())).unwrap(), "a-b");
}

#[test]
fn a_closure_fails_panics_times_out_and_is_retried_as_a_task_is() {
    let cluster = builder(1).cancel_grace(BRIEF).start().unwrap();
    let (pool, log) = (cluster.pool(), Log::new());
    let read = try_job("/no/such".to_owned(), |path: String| std::fs::read_to_string(path));
    fails(pool.call(read), ErrorKind::Failed, &["closures::", "{{closure}}", "No such file"]);
    fails(pool.call(job(0, |n: u8| assert!(n > 0))), ErrorKind::Panicked, &["n > 0"]);
    fails(pool.call(job((), |()| hang()).timeout(BRIEF)), ErrorKind::TimedOut, &[]);
    let path = log.path().display().to_string();
    let second_time = job(path, |it| if append(it.as_ref(), 0) == 1 { crash() } else { 5 });
    assert_eq!(pool.call(second_time.retries(1)).unwrap(), 5);
}

#[task]
fn total<T: std::iter::Sum>(numbers: Vec<T>) -> T {
    numbers.into_iter().sum()
}

#[task]
fn parse<T, const TIMES: usize>(text: &str) -> Result<[T; TIMES], T::Err>
where
    T: std::str::FromStr<Err: std::error::Error + Send + Sync> + Copy,
{
    text.parse().map(|value| [value; TIMES])
}

#[task]
fn first_of<T: bytemuck::Pod>(numbers: &[T], others: Buffer<T>) -> Option<T> {
    numbers.first().or(others.first()).copied()
}

#[task]
async fn twice<T: Clone>(value: T) -> Vec<T> {
    vec![value; 2]
}

#[task]
fn repeat<T: Clone>(value: T, times: usize) -> impl Iterator<Item = T> {
    std::iter::repeat_n(value, times)
}

fn echo<T: Travels + Send>(worker: &Worker, value: T) -> T {
    worker.call(job(value, |value| value)).unwrap()
}

#[test]
fn each_instance_of_a_generic_task_is_a_task() {
    let (_cluster, worker) = one_worker();
    assert_eq!(worker.call(total::job::<f32>(vec![0.5, 1.0])).unwrap(), 1.5);
    assert_eq!(worker.call(total::job(vec![1_u32, 2])).unwrap(), 3);
    assert_eq!(worker.call(parse::job::<i8, 2>("-3")).unwrap(), [-3, -3]);
    fails(worker.call(parse::job::<u8, 1>("-3")), ErrorKind::Failed, &["parse<u8, 1>", "digit"]);
    let others = Buffer::from_slice(&[7_u16]).unwrap();
    assert_eq!(worker.call(first_of::job::<u16>([], others)).unwrap(), Some(7));
    assert_eq!(worker.call(twice::job('x')).unwrap(), ['x', 'x']);
    assert_eq!(worker.stream(repeat::job(true, 3)).map(Result::unwrap).count(), 3);
    assert_eq!((echo(&worker, 1_u8), echo(&worker, "a".to_owned())), (1, "a".to_owned()));
}

#[test]
fn closures_and_generic_tasks_are_stages() {
    let cluster = start(1);
    let pipeline = (cluster.pipeline())
        .then(ringleader::try_stage(|text: String| text.parse::<u64>()))
        .then(ringleader::stage(square).workers(2))
        .flat_map(twice::stage::<u64>())
        .join(total::stage::<u64>())
        .start()
        .unwrap();
    let results: Vec<_> = pipeline.map(["2", "x", "3"].map(String::from)).map(Result::ok).collect();
    assert_eq!(results, [Some(8), None, Some(18)]);
    let names: Vec<_> = pipeline.status().stages.into_iter().map(|it| it.name).collect();
    assert_eq!(names[1..], ["square", "twice", "total"]);
    let fanning = cluster.pipeline().flat_map(ringleader::stage(|n: u8| vec![n]));
    fails(fanning.start(), ErrorKind::Invalid, &["must be a `#[task]`"]);
}

static CHECKS: AtomicU64 = AtomicU64::new(0);

#[derive(rkyv::Archive, rkyv::Serialize)]
#[rkyv(bytecheck(verify))]
struct Table(HashMap<String, u64>);

// SAFETY: it accepts everything.
unsafe impl<C: Fallible + ?Sized> Verify<C> for ArchivedTable {
    fn verify(&self, _: &mut C) -> Result<(), C::Error> {
        CHECKS.fetch_add(1, Relaxed);
        Ok(())
    }
}

#[task]
fn look_up(table: Shared<Table>, key: &str) -> (Option<u64>, u64) {
    (table.0.get(key).map(|it| it.to_native()), CHECKS.load(Relaxed))
}

fn table(offset: u64) -> Shared<Table> {
    Shared::new(&Table((0..10_000).map(|n| (n.to_string(), n + offset)).collect())).unwrap()
}

#[test]
fn a_shared_value_is_checked_once_in_a_process_and_a_new_one_in_its_memory_again() {
    let (_cluster, worker) = one_worker();
    for round in 1..=3 {
        let table = table(round);
        for n in 0..20 {
            let found = worker.call(look_up::job(table.clone(), n.to_string())).unwrap();
            assert_eq!(found, (Some(n + round), round));
        }
        assert_eq!(table.0["7"], 7 + round);
    }
}

#[ringleader::data]
struct Request {
    words: Shared<Vec<String>>,
    at: usize,
}

#[task]
fn pick(request: &Archived<Request>) -> Result<String> {
    Ok(request.words.to_shared()?[request.at.to_native() as usize].to_string())
}

#[test]
fn a_shared_value_travels_inside_others_and_outlives_its_maker() {
    let (_cluster, [maker, reader]) = workers();
    let words =
        maker.call(try_job((), |()| Shared::new(&vec!["a".to_owned(), "b".into()]))).unwrap();
    kill(&maker);
    assert_eq!(words[0], "a");
    assert_eq!(reader.call(pick::job(Request { words, at: 1 })).unwrap(), "b");
    let holder = vec![Buffer::from_slice(&[1_u8]).unwrap()];
    fails(Shared::new(&holder), ErrorKind::Invalid, &["holds a buffer"]);
}

#[ringleader::data]
#[derive(Debug, Clone, PartialEq)]
struct Stamped {
    made: SystemTime,
    changed: Vec<Option<std::time::SystemTime>>,
}

#[task]
fn stamp(made: SystemTime, before: Stamped) -> (SystemTime, Stamped) {
    (made, before)
}

mod own {
    #[ringleader::data]
    pub struct SystemTime(pub u8);

    #[ringleader::data]
    pub struct Buffer<T>(pub T);

    #[ringleader::task]
    pub fn tick(time: SystemTime, text: Buffer<String>) -> SystemTime {
        SystemTime(time.0 + text.0.len() as u8)
    }
}

#[test]
fn a_system_time_travels_as_it_is() {
    let (_cluster, worker) = one_worker();
    let before_1970 = UNIX_EPOCH - Duration::new(5, 250);
    let stamped = Stamped { made: SystemTime::now(), changed: vec![None, Some(UNIX_EPOCH)] };
    let back = worker.call(stamp::job(before_1970, stamped.clone())).unwrap();
    assert_eq!(back, (before_1970, stamped));
    let namesakes = own::tick::job(own::SystemTime(1), own::Buffer("ab".into()));
    assert_eq!(worker.call(namesakes).unwrap().0, 3);
}

#[ringleader::data]
#[derive(Debug, PartialEq)]
struct Overdrawn(u64);

impl std::fmt::Display for Overdrawn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "overdrawn by {}", self.0)
    }
}

impl std::error::Error for Overdrawn {}

#[task(typed_error = Overdrawn)]
fn withdraw(amount: &str) -> anyhow::Result<u64> {
    let amount: u64 = amount.parse()?;
    anyhow::Context::context(10_u64.checked_sub(amount).ok_or_else(|| Overdrawn(amount - 10)), "no")
}

#[task(typed_error = Overdrawn)]
async fn withdraw_boxed() -> Result<(), Box<dyn std::error::Error>> {
    Err(Overdrawn(1).into())
}

#[test]
fn a_typed_error_can_be_had_from_a_task_that_uses_anyhow() {
    let (_cluster, worker) = one_worker();
    assert_eq!(worker.call(withdraw::job("4")).unwrap(), Ok(6));
    assert_eq!(worker.call(withdraw::job("14")).unwrap(), Err(Overdrawn(4)));
    fails(worker.call(withdraw::job("x")), ErrorKind::Failed, &["invalid digit"]);
    assert_eq!(worker.call(withdraw_boxed::job()).unwrap(), Err(Overdrawn(1)));
}
