//! The tasks and data types that were linked into this program.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use ringleader_shm::frame::Payload;
use ringleader_shm::sys::{AtLoad, run_at_load};

use super::results::{ItemSink, Results};
use crate::base::linked::Linked;
use crate::base::{Error, Result, build, hash};

/// Decodes a job's arguments, runs the function and encodes its result into an empty payload.
pub type Run = fn(&mut Payload, &mut Payload) -> Result<()>;

/// The rest of a job that waits without its thread. It ends with the encoded result.
pub type JobFuture = Pin<Box<dyn Future<Output = Result<Payload>>>>;
/// Like [`Run`], but it may leave the work to a future.
pub type Start = fn(&mut Payload, &mut Payload) -> Result<Option<JobFuture>>;
/// Like [`Run`], for a stage.
pub type Staged = fn(&mut Payload, &mut Results) -> Result<()>;
/// Like [`Run`], for a task that returns an iterator.
pub type Stream = fn(&mut Payload, &mut dyn ItemSink) -> Result<()>;
/// Makes an argument that is a `Vec` or a pair out of a payload for each element.
pub type Gather = fn(Vec<Payload>) -> Result<Payload>;

/// The top bits of the id of every [`Instance`].
const INSTANCE_MARK: u64 = 0xc105 << 48;
const HASH_BITS: u64 = (1 << 48) - 1;

/// How other processes name a task.
pub enum TaskId {
    /// By a hash of its name, which is zero until the registry is built.
    Named(&'static AtomicU64),
    /// By the type of an [`Instance`], and this build.
    Instance(fn() -> TypeId),
}

/// A closure's task, or a generic one with its parameters filled in. The compiler makes one only
/// where it is used, so it has no `static` that could be listed.
pub trait Instance {
    /// Its id must be `TaskId::of::<Self>()`.
    const TASK: &'static Task;
}

impl TaskId {
    /// That of an [`Instance`].
    pub const fn of<I>() -> Self {
        Self::Instance(typeid::of::<I>)
    }
}

/// An instance's task. A program that has this call lists the task in every process.
#[inline(always)]
pub fn listed<I: Instance>() -> &'static Task {
    struct Listing<I>(PhantomData<I>);
    impl<I: Instance> AtLoad for Listing<I> {
        fn run() {
            INSTANCES.add(I::TASK);
        }
    }
    run_at_load::<Listing<I>>();
    I::TASK
}

#[inline]
fn id_of_instance(instance: TypeId) -> u64 {
    /// A `TypeId` is a hash already.
    struct Bits(u64);
    impl Hasher for Bits {
        fn finish(&self) -> u64 {
            self.0
        }

        fn write(&mut self, bytes: &[u8]) {
            self.0 = hash::extend(self.0, bytes);
        }

        fn write_u64(&mut self, word: u64) {
            self.0 ^= word;
        }
    }
    // Another build can have the same type with other code.
    static BUILD: LazyLock<u64> = LazyLock::new(|| hash::of(build::identity().as_bytes()));
    let mut bits = Bits(*BUILD);
    instance.hash(&mut bits);
    INSTANCE_MARK | bits.finish() & HASH_BITS
}

/// What `#[task]` records about a function.
pub struct Task {
    name: fn() -> &'static str,
    /// File, line and column. They tell apart tasks of one name, such as two in sibling blocks.
    place: (&'static str, u32, u32),
    /// The types that travel, as spelled but without their module paths.
    signature: &'static str,
    pub(crate) run: Run,
    /// A job of such a task is *pinned*: it runs on its worker's first thread, which has the futures
    /// and the actors.
    pub(crate) start: Option<Start>,
    pub(crate) staged: Option<Staged>,
    pub(crate) stream: Option<Stream>,
    pub(crate) gather: Option<Gather>,
    pub(crate) takes_state: bool,
    pub(crate) changes_state: bool,
    /// It makes state that checkpoints save.
    pub(crate) is_checkpointed: bool,
    /// As a stage, it can split its result and gather its argument if their types allow that.
    pub(crate) knows_parts: bool,
    /// It is a method of an actor.
    pub(crate) is_method: bool,
    id: TaskId,
}

/// Filled by `#[task]`.
pub static TASKS: Linked<&Task> = Linked::new();
static INSTANCES: Linked<&Task> = Linked::new();
/// Filled by `#[data]`: a type's name, and its fields as spelled.
pub static LAYOUTS: Linked<(&str, &str)> = Linked::new();

impl Task {
    /// A task that can only be called.
    pub const fn new(
        id: TaskId,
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
            start: None,
            staged: None,
            stream: None,
            gather: None,
            takes_state: false,
            changes_state: false,
            is_checkpointed: false,
            knows_parts: true,
            is_method: false,
            id,
        }
    }

    /// Lets its jobs wait without their thread.
    pub const fn suspending(self, start: Start) -> Self {
        Self { start: Some(start), ..self }
    }

    /// Notes that it is a method of an actor.
    pub const fn method(self) -> Self {
        Self { is_method: true, ..self }
    }

    /// Adds what it needs to be a stage.
    pub const fn staged(self, staged: Staged, gather: Option<Gather>) -> Self {
        Self { staged: Some(staged), gather, ..self }
    }

    /// For a closure, of whose types generic code cannot tell whether they have parts.
    pub(crate) const fn without_parts(self) -> Self {
        Self { knows_parts: false, ..self }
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

    /// Its name without its path and its generic arguments.
    pub(crate) fn short_name(&self) -> &'static str {
        let path = self.name().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default()
    }

    pub(crate) fn name(&self) -> &'static str {
        (self.name)()
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        match self.id {
            TaskId::Named(id) => {
                if id.load(Relaxed) == 0 {
                    all();
                }
                id.load(Relaxed)
            }
            TaskId::Instance(instance) => id_of_instance(instance()),
        }
    }

    /// The signature, followed by the fields of every data type that it reaches.
    pub(crate) fn full_signature(&self) -> String {
        // The protocol's version stands for the library's own types, whose names a user's may share.
        if self.name().starts_with("ringleader::") {
            return self.signature.to_owned();
        }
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

/// Every task that has a name, by id.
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
            if let TaskId::Named(place) = task.id {
                place.store(id, Relaxed);
            }
            by_id.insert(id, task);
        }
        by_id
    })
}

/// `None` for an id that two instances have, so that neither runs in the other's place.
fn instances() -> &'static BTreeMap<u64, Option<&'static Task>> {
    static BY_ID: LazyLock<BTreeMap<u64, Option<&'static Task>>> = LazyLock::new(|| {
        let mut by_type = BTreeMap::new();
        for task in INSTANCES.items() {
            if let TaskId::Instance(instance) = task.id {
                by_type.insert(instance(), task);
            }
        }
        let mut by_id = BTreeMap::new();
        for task in by_type.into_values() {
            by_id.entry(task.id()).and_modify(|it| *it = None).or_insert(Some(task));
        }
        by_id
    });
    &BY_ID
}

pub(crate) fn find(id: u64) -> Result<&'static Task> {
    match all().get(&id) {
        Some(task) => Ok(task),
        None if id & !HASH_BITS != INSTANCE_MARK => {
            Err(Error::invalid("the worker's program has no such task"))
        }
        None => instances().get(&id).copied().flatten().ok_or_else(|| {
            let why = "a closure or a generic task needs the same build on both sides, \
                       and the worker runs another";
            Error::new(crate::base::ErrorKind::Refused, why)
        }),
    }
}

/// The id of some task of this name.
pub(crate) fn id_named(name: &str) -> Option<u64> {
    let named = all().values().find(|task| task.name() == name).copied();
    named.or_else(|| INSTANCES.items().into_iter().find(|task| task.name() == name)).map(Task::id)
}
