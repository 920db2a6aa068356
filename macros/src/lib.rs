//! The attributes of `ringleader`. Use them through that crate.

mod actor;
mod checks;
mod data;
mod entry;
mod function;
mod options;
mod output;
mod parameter;
mod spelling;
mod task;

use proc_macro::TokenStream;

/// Lets workers run a free function.
///
/// The function stays as it is, and `name::job(..)` is added, which returns a `Job`.
///
/// | Parameter | `job` takes | The task gets |
/// |---|---|---|
/// | an owned value | the same | its own copy |
/// | `&str`, `&Path`, a slice of plain numbers | `impl AsRef<_> + Send` | a borrow of the frame |
/// | `&Archived<T>` | `impl Borrow<T> + Send` | the archive, in place |
/// | `Buffer<T>`, `BufferMut<T>`, also inside other types | the same | the same memory |
/// | `Shared<T>`, also inside other types | the same | the same memory |
/// | `&Context` | nothing | the running job |
/// | `#[state] &T` or `#[state] &mut T` | nothing | the thread's state of that type |
///
/// A function that takes one owned value or one `&Archived<T>` also gets `name::stage()`, for
/// pipelines. One that returns `impl Iterator<Item = T>` or `impl Stream<Item = T>` is read with
/// `stream`, or is a source for graphs: its `job` is a `StreamingJob`. The iterator, its items or both
/// may be in a `Result`.
///
/// It may be generic, as in `total::job::<f32>(numbers)`; both sides must then run the same build. It
/// may be `async`, and a worker then runs many of its jobs at once.
///
/// If the function returns a `Result`, its caller gets the `Ok` value, or an error of the kind
/// `Failed` with the text and the causes of the `Err`.
///
/// | Option | Effect |
/// |---|---|
/// | `typed_error` | The caller gets the whole `Result<T, E>`, so `E` must be able to travel. |
/// | `typed_error = E` | For anyhow's errors and boxes: the caller gets a `Result<T, E>` if the error can be downcast to `E`. Any other fails the job. |
/// | `state` | The value, which need not be `Send`, stays on the worker as state. Give the job to `ClusterBuilder::init`. |
/// | `state, checkpoint` | The same, for a value that can travel. A stage with `checkpoint_every` keeps it through a crash. |
/// | `jobs = other` | The constructor is `other::job`, for when a module or type has the function's name. |
/// | `name = "text"` | Names the task, instead of its path, so that different programs can share it. |
#[proc_macro_attribute]
pub fn task(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(task::expand, options, item)
}

/// Lets a struct or an enum travel to and from tasks.
///
/// It derives rkyv's `Archive`, `Serialize` and `Deserialize`, and also handles recursive types and
/// fields with a `PathBuf` or a `SystemTime`. `#[rkyv(..)]` attributes work as usual. The archive of `Name` is
/// `ArchivedName`, also written `Archived<Name>`.
#[proc_macro_attribute]
pub fn data(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(data::expand, options, item)
}

/// Lets values of a type live on workers, and be called from any process of the cluster.
///
/// On `impl Counter`, it writes the handle `CounterActor`, which is `Clone` and `Send`, and can be an
/// argument or a result. The type itself need not be `Send`, nor able to travel.
///
/// | In the block | On the handle |
/// |---|---|
/// | a function that returns `Self`, or a `Result` of it | the same, returning a `NewActor` for `Pool::create` or `Worker::create` |
/// | a method that takes `&self` or `&mut self` | the same, returning a `MethodCall` |
/// | one that returns an iterator or a stream | the same, returning a `Streamed` |
///
/// Parameters and results follow the rules of [`task`](macro@task), and all may be `async`.
/// `#[task(typed_error)]` works on a method. Helpers go in another `impl` block.
///
/// Methods run one at a time, in each caller's order. A stream has the actor until it ends, unless its
/// type says that it borrows nothing, with `+ use<>` or `+ 'static`.
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(actor::expand, options, item)
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn restore_types(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(data::restore_types, options, item)
}

/// Calls `ringleader::init()` before anything else in `main`. It can stand above or below an
/// attribute that starts a runtime, such as `#[tokio::main]`.
#[proc_macro_attribute]
pub fn main(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(entry::expand, options, item)
}

type Tokens = proc_macro2::TokenStream;

/// After an error the item is kept, so that its users raise no further ones.
fn expand(
    transform: fn(Tokens, Tokens) -> syn::Result<Tokens>,
    options: TokenStream,
    item: TokenStream,
) -> TokenStream {
    let item = Tokens::from(item);
    let keep = |error: syn::Error| {
        [error.into_compile_error(), actor::as_written(task::as_written(item.clone()))]
    };
    transform(options.into(), item.clone())
        .unwrap_or_else(|it| keep(it).into_iter().collect())
        .into()
}
