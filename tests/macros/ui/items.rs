use ringleader::{data, task};

#[task]
unsafe fn dangerous() {}

#[task(typed_errors)]
fn misspelt() {}

#[task(checkpoint)]
fn stateless() {}

#[task]
fn opaque() -> impl Copy {}

#[task]
struct NotAFunction;

impl NotAFunction {
    #[task]
    fn method(&self) {}
}

#[data]
struct Borrowing<'a>(&'a str);

#[ringleader::main]
async fn without_runtime() {}

fn main() {}
