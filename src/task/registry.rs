//! The tasks and data types that were linked into this program.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader_shm::frame::Payload;

use super::results::{ItemSink, Results};
use crate::base::linked::Linked;
use crate::base::{Result, hash};

/// Decodes a job's arguments, runs the function and encodes its result into an empty payload.
pub type Run = fn(&mut Payload, &mut Payload) -> Result<()>;

/// Like [`Run`], for a stage.
pub type Staged = fn(&mut Payload, &mut Results) -> Result<()>;
/// Like [`Run`], for a task that returns an iterator.
pub type Stream = fn(&mut Payload, &mut dyn ItemSink) -> Result<()>;
/// Makes an argument that is a `Vec` or a pair out of a payload for each element.
pub type Gather = fn(Vec<Payload>) -> Result<Payload>;

/// What `#[task]` records about a function.
pub struct Task {
    name: fn() -> &'static str,
    /// File, line and column. They tell apart tasks of one name, such as two in sibling blocks.
    place: (&'static str, u32, u32),
    /// The types that travel, as spelled but without their module paths.
    signature: &'static str,
    pub(crate) run: Run,
    pub(crate) staged: Option<Staged>,
    pub(crate) stream: Option<Stream>,
    pub(crate) gather: Option<Gather>,
    pub(crate) takes_state: bool,
    pub(crate) changes_state: bool,
    /// It makes state that checkpoints save.
    pub(crate) is_checkpointed: bool,
    /// Zero until the registry is built.
    id: AtomicU64,
}

/// Filled by `#[task]`.
pub static TASKS: Linked<&Task> = Linked::new();
/// Filled by `#[data]`: a type's name, and its fields as spelled.
pub static LAYOUTS: Linked<(&str, &str)> = Linked::new();

impl Task {
    /// A task that has no id yet.
    pub const fn new(
        name: fn() -> &'static str,
        place: (&'static str, u32, u32),
        signature: &'static str,
        run: Run,
    ) -> Self {
        Self {
            name,
            place,
            signature,
            run,
            staged: None,
            stream: None,
            gather: None,
            takes_state: false,
            changes_state: false,
            is_checkpointed: false,
            id: AtomicU64::new(0),
        }
    }

    /// Adds what it needs to be a stage.
    pub const fn staged(self, staged: Staged, gather: Option<Gather>) -> Self {
        Self { staged: Some(staged), gather, ..self }
    }

    /// Adds what it needs to be a source.
    pub const fn streaming(self, stream: Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Notes that it has a `#[state]` parameter, and whether that is `&mut`.
    pub const fn stateful(self, changes_state: bool) -> Self {
        Self { takes_state: true, changes_state, ..self }
    }

    /// Notes that it has the option `checkpoint`.
    pub const fn checkpointed(self) -> Self {
        Self { is_checkpointed: true, ..self }
    }

    pub(crate) fn name(&self) -> &'static str {
        (self.name)()
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        if self.id.load(Relaxed) == 0 {
            all();
        }
        self.id.load(Relaxed)
    }

    /// The signature, followed by the fields of every data type that it reaches.
    pub(crate) fn full_signature(&self) -> String {
        let (layouts, mut reached) = (LAYOUTS.items(), BTreeSet::new());
        let mut unread = vec![self.signature];
        while let Some(text) = unread.pop() {
            for word in text.split(|c: char| !c.is_alphanumeric() && c != '_') {
                let named = layouts.iter().filter(|layout| layout.0 == word);
                unread.extend(named.filter(|&&it| reached.insert(it)).map(|it| it.1));
            }
        }
        let describe = |text, (name, fields)| format!("{text}, {name} {fields}");
        reached.into_iter().fold(self.signature.to_owned(), describe)
    }
}

/// Every task, by id.
pub(crate) fn all() -> &'static BTreeMap<u64, &'static Task> {
    static BY_ID: OnceLock<BTreeMap<u64, &'static Task>> = OnceLock::new();
    BY_ID.get_or_init(|| {
        let mut tasks = TASKS.items();
        tasks.sort_by_key(|task| (task.name(), task.place));
        let mut by_id = BTreeMap::new();
        for task in tasks {
            let mut id = hash::of(task.name().as_bytes());
            while id == 0 || by_id.contains_key(&id) {
                id = hash::extend(id, b"'");
            }
            task.id.store(id, Relaxed);
            by_id.insert(id, task);
        }
        by_id
    })
}
