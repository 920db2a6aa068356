//! The closures that `route_by` is given, by ids that hold in every process of one build.

use std::any::{Any, TypeId};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::marker::PhantomData;

use ringleader_shm::sys::{AtLoad, captures_nothing, closure_of, run_at_load};

use crate::base::linked::Linked;
use crate::base::{Error, Result};

/// Gives the hash of an item's key.
pub(crate) type KeyFunction = &'static (dyn Fn(&dyn Any) -> u64 + Sync);

static KEYS: Linked<(u64, KeyFunction)> = Linked::new();

/// It is the same in every process of one build.
fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

struct Key<T, F>(PhantomData<(T, F)>);

impl<T: 'static, K: Hash, F: Fn(&T) -> K + Send + Sync + 'static> AtLoad for Key<T, F> {
    fn run() {
        // SAFETY: only `list` names this type, and it has been given the closure.
        let key = unsafe { closure_of::<F>() };
        let hash = move |item: &dyn Any| item.downcast_ref().map_or(0, |it| hash_of(key(it)));
        KEYS.add((hash_of(TypeId::of::<(T, F)>()), Box::leak(Box::new(hash))));
    }
}

/// Lists a closure, and returns its id.
pub(crate) fn list<T: 'static, K: Hash, F>(_key: F) -> u64
where
    F: Fn(&T) -> K + Copy + Send + Sync + 'static,
{
    const {
        assert!(
            captures_nothing::<F>(),
            "this closure runs in other processes, so it cannot capture anything: use only its argument"
        );
    }
    run_at_load::<Key<T, F>>();
    hash_of(TypeId::of::<(T, F)>())
}

pub(crate) fn find(id: u64) -> Result<KeyFunction> {
    let found = KEYS.items().into_iter().find(|it| it.0 == id).map(|it| it.1);
    found.ok_or_else(|| Error::invalid("this program has no such closure for `route_by`"))
}
