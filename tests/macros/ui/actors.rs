use ringleader::actor;

struct Unmade;

#[actor]
impl Unmade {
    fn method(&self) {}
}

struct Consumed;

#[actor]
impl Consumed {
    fn new() -> Self {
        Self
    }

    fn finish(self) {}
}

struct Generic<T>(T);

#[actor]
impl<T> Generic<T> {}

#[actor]
impl Default for Unmade {
    fn default() -> Self {
        Self
    }
}

fn main() {}
