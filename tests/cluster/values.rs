//! What can travel, and that it arrives intact.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ringleader::{Archived, Serde};

use crate::common::*;

/// Defines a task that returns its argument, and sends `$value` through it.
macro_rules! round_trip {
    ($worker:expr, $type:ty, $value:expr) => {{
        #[task]
        fn echo(value: $type) -> $type {
            value
        }
        let expected: $type = $value;
        assert_eq!($worker.call(echo::job($value)).unwrap(), expected);
    }};
}

#[data]
#[derive(Debug, Clone, PartialEq)]
struct Record {
    name: String,
    scores: Vec<f32>,
    home: Option<PathBuf>,
}

#[data]
#[derive(Debug, PartialEq)]
enum Tree<T> {
    Leaf(T),
    Branch { children: Vec<Tree<T>> },
}

#[data]
#[derive(Debug, PartialEq)]
pub struct Folder(pub Vec<Entry>);

#[data]
#[derive(Debug, PartialEq)]
pub enum Entry {
    File,
    Folder(Box<Folder>),
}

fn record() -> Record {
    Record {
        name: "a name too long to lie inline".into(),
        scores: vec![1.5, 2.5],
        home: Some(odd_path()),
    }
}

fn odd_path() -> PathBuf {
    OsStr::from_bytes(b"/not/utf-8/\xff").into()
}

#[test]
fn owned_values_arrive_intact() {
    let (_cluster, worker) = one_worker();
    round_trip!(worker, (), ());
    round_trip!(
        worker,
        (usize, isize, u128, char),
        (usize::MAX, isize::MIN, u128::MAX, '\u{10ffff}')
    );
    round_trip!(worker, Vec<String>, (0..1000).map(|n| n.to_string()).collect());
    round_trip!(worker, HashMap<String, Option<u8>>, [("a".into(), None), ("b".into(), Some(1))].into());
    round_trip!(worker, Record, record());
    round_trip!(
        worker,
        Tree<u8>,
        Tree::Branch { children: vec![Tree::Leaf(1), Tree::Branch { children: vec![] }] }
    );
    round_trip!(worker, Folder, Folder(vec![Entry::Folder(Box::new(Folder(vec![Entry::File])))]));
}

#[test]
fn paths_travel_as_bytes_inside_any_container() {
    let (_cluster, worker) = one_worker();
    round_trip!(worker, PathBuf, odd_path());
    round_trip!(
        worker,
        Vec<(u8, Option<std::path::PathBuf>)>,
        vec![(1, Some(odd_path())), (2, None)]
    );
    round_trip!(worker, HashMap<PathBuf, Box<PathBuf>>, [(odd_path(), odd_path().into())].into());
    round_trip!(worker, BTreeMap<PathBuf, u8>, [("a/b".into(), 1), ("a.b".into(), 2)].into());
    round_trip!(
        worker,
        (HashSet<PathBuf>, BTreeSet<PathBuf>),
        ([odd_path()].into(), [odd_path()].into())
    );

    #[task]
    fn parent(path: &Path) -> std::io::Result<PathBuf> {
        Ok(path.parent().ok_or(std::io::ErrorKind::NotFound)?.into())
    }
    assert_eq!(worker.call(parent::job(odd_path().join("x"))).unwrap(), odd_path());
}

#[test]
fn borrowed_parameters_are_read_in_place() {
    #[task]
    fn describe(tag: &str, wide: &[u128], floats: &[f32], record: &Archived<Record>) -> String {
        let home = record.home.as_deref().unwrap();
        format!("{tag} {wide:?} {floats:?} {} {}", record.scores[1], home == odd_path())
    }
    let ((_cluster, worker), record) = (one_worker(), record());
    let job = describe::job("odd", [7], vec![0.5, 1.0], &record);
    assert_eq!(worker.call(job).unwrap(), "odd [7] [0.5, 1.0] 2.5 true");
}

#[test]
fn a_task_takes_any_number_of_parameters_and_patterns() {
    #[task]
    #[allow(clippy::too_many_arguments)]
    fn total(
        mut total: u8,
        (b, c): (u8, u8),
        _: u8,
        d: u8,
        e: u8,
        f: u8,
        g: u8,
        h: u8,
        i: u8,
        j: u8,
        k: u8,
        l: u8,
        m: u8,
        n: [u8; 100],
    ) -> u8 {
        total += b + c + d + e + f + g + h + i + j + k + l + m + n[99];
        total
    }
    let (_cluster, worker) = one_worker();
    let job = total::job(1, (1, 1), 100, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, [1; 100]);
    assert_eq!(worker.call(job).unwrap(), 14);
}

#[test]
fn tasks_of_one_name_are_told_apart_and_can_avoid_a_module() {
    use std::process;
    #[task(jobs = processing)]
    fn process() -> u32 {
        process::id()
    }
    let first = {
        #[task]
        fn twin() -> u8 {
            1
        }
        twin::job()
    };
    let second = {
        #[task]
        fn twin() -> u8 {
            2
        }
        twin::job()
    };
    let (_cluster, worker) = one_worker();
    assert_eq!([first, second].map(|job| worker.call(job).unwrap()), [1, 2]);
    assert_eq!(worker.call(processing::job()).unwrap(), worker.pid());
}

#[test]
fn an_argument_and_a_result_can_pass_four_gibibytes() {
    const LEN: usize = (4 << 30) + 4096;
    #[task]
    fn ends(head: &str, bytes: &[u8], tail: &str) -> (String, usize, u8) {
        (format!("{head}{tail}"), bytes.len(), bytes[LEN - 1])
    }
    /// Text, because an unoptimised build checks the bytes of a vector one by one.
    #[task]
    fn huge() -> (String, Vec<String>, String) {
        let mut text = vec![0; LEN / 2];
        text[LEN / 2 - 1] = b'z';
        let zeros = String::from_utf8(vec![0; LEN / 2]).unwrap();
        (
            "a head that is not inline".into(),
            vec![zeros, String::from_utf8(text).unwrap()],
            "tail".into(),
        )
    }
    let (_cluster, worker) = with_worker(builder(1).heap_limit(2 * LEN));
    let mut bytes = vec![0; LEN];
    bytes[LEN - 1] = 9;
    assert_eq!(worker.call(ends::job("he", &bytes, "re")).unwrap(), ("here".into(), LEN, 9));
    // One such block at a time.
    until(|| ringleader::heap_usage().is_ok_and(|usage| usage.held + usage.cached < LEN / 2));
    let view = worker.view(huge::job()).unwrap();
    assert_eq!((view.0.as_str(), view.2.as_str()), ("a head that is not inline", "tail"));
    assert_eq!(view.1.iter().map(|half| half.len()).sum::<usize>(), LEN);
    assert!(view.1[1].ends_with('z'));
}

#[test]
fn a_view_outlives_its_worker_and_its_cluster() {
    #[task]
    fn records(count: usize) -> Vec<Record> {
        vec![record(); count]
    }
    let (cluster, worker) = one_worker();
    let small = worker.view(records::job(1)).unwrap();
    let large = worker.spawn(records::job(10_000)).into_view().unwrap();
    (0..50).for_each(|_| drop(worker.view(filled::job(MIB, 0xff)).unwrap()));
    drop(cluster);
    assert!(small.iter().chain(large.iter()).all(|it| it.name == record().name));
    assert_eq!(large.into_owned().unwrap(), vec![record(); 10_000]);
}

#[test]
fn serde_values_travel_in_a_wrapper() {
    let (_cluster, worker) = one_worker();
    let json = || serde_json::json!({ "list": [1, null, "two"], "nested": { "real": 1.5 } });
    round_trip!(worker, Serde<serde_json::Value>, Serde::new(json()));
}
