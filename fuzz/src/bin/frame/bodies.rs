//! The types that a frame is decoded as, by its `task`. Between them they use every way in which
//! ringleader reads a body.

use std::collections::{BTreeMap, VecDeque};
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ringleader::__private::{Borrowed, Owned, encode};
use ringleader::fuzzing::{self, Leader};
use ringleader::rkyv::with::Identity;
use ringleader::{Archived, Buffer, BufferMut, Pool, Remote, Sender, Worker, data, task};
use ringleader_shm::frame::Payload;

#[data]
enum Tree {
    Leaf(char, bool),
    Text(String),
    Nest(Box<Tree>),
    Many(Vec<Tree>),
}

/// It has no hash table, because rkyv's own check of one can overflow; see the README.
#[data]
struct Record {
    buffer: Buffer<u32>,
    tree: Tree,
    names: BTreeMap<String, Option<u16>>,
    ordered: BTreeMap<u32, String>,
    shared: Vec<Arc<str>>,
    paths: VecDeque<PathBuf>,
    outcome: Result<PathBuf, u8>,
}

#[task]
fn nothing() {}

type Own<T> = Owned<T, Identity>;
type Slices = (Borrowed<str>, (Borrowed<[u32]>, (Borrowed<Path>, ())));
type Buffers = (Buffer<u16>, Vec<BufferMut<u64>>);

pub fn decode(task: u64, payload: &mut Payload) {
    match task % 8 {
        1 => fuzzing::own_bodies(payload),
        2 => _ = black_box(fuzzing::decode::<Slices>(payload)),
        3 => _ = black_box(fuzzing::decode::<Own<Buffers>>(payload)),
        4 => _ = black_box(fuzzing::decode::<Own<Record>>(payload)),
        5 => _ = fuzzing::view(std::mem::take(payload), look),
        6 => _ = black_box(fuzzing::decode::<Own<Tree>>(payload)),
        7 => {
            let _ = fuzzing::decode::<Own<Worker>>(payload);
            let _ = fuzzing::decode::<Own<Pool>>(payload);
            let _ = fuzzing::decode::<Own<Remote<u8>>>(payload);
            let _ = fuzzing::decode::<Own<Sender<u8>>>(payload);
        }
        _ => {}
    }
}

fn look(record: &Archived<Record>) {
    black_box((record.buffer.last().copied(), record.names.get("a"), record.names.iter().count()));
    black_box((
        record.ordered.get(&1.into()),
        record.paths.iter().map(|it| it.iter().count()).max(),
    ));
    black_box(record.shared.iter().map(|it| it.chars().count()).max());
}

/// Valid bodies, each with its task.
pub fn examples() -> Vec<(u8, Vec<u8>)> {
    macro_rules! body {
        ($parameter:ty, $value:expr) => {{
            let mut payload = Payload::default();
            drop(encode::<$parameter>($value, &mut payload).unwrap());
            payload.body().to_vec()
        }};
    }
    let leaves = || vec![Tree::Leaf('é', true), Tree::Text("longer than sixteen bytes".into())];
    let tree = || Tree::Nest(Box::new(Tree::Many(leaves())));
    let record = Record {
        buffer: Buffer::from_slice(&[1]).unwrap(),
        tree: tree(),
        names: [("a".into(), Some(1))].into(),
        ordered: (0..7).map(|key| (key, "b".into())).collect(),
        shared: vec![Arc::from("twice"); 2],
        paths: ["/a/b".into()].into(),
        outcome: Ok("c".into()),
    };
    let buffers = (Buffer::from_slice(&[1]).unwrap(), vec![BufferMut::zeroed(1).unwrap()]);
    let leader = Leader::new(Leader::GRAPHS - 1, nothing::job()).unwrap();
    let assignments = (0..4).map(|worker| leader.assignment(worker).unwrap().body().to_vec());
    let own = fuzzing::own_examples().unwrap().into_iter().chain(assignments);
    let others = [
        (2, body!(Slices, ("text", (&[1, 2], (Path::new("/a"), ()))))),
        (3, body!(Own<Buffers>, &buffers)),
        (4, body!(Own<Record>, &record)),
        (5, body!(Own<Record>, &record)),
        (6, body!(Own<Tree>, &tree())),
        (7, body!(Own<Vec<u64>>, &vec![0, 1, 1, 1, 1, 1, 1])),
    ];
    own.map(|body| (1, body)).chain(others).collect()
}
