//! Values that live on one worker, and handles that call their methods from anywhere.
//!
//! An actor is counted as a reference is: its worker keeps the result of a job for it, and drops the
//! value with that. Its constructor and its methods are ordinary jobs, whose first argument is its key.

mod life;

mod restarter;

mod handle;

mod creation;
mod method;

pub use creation::{NewActor, new_actor};
pub use handle::{Actor, ActorHandle};
pub use method::{MethodCall, method_call};
