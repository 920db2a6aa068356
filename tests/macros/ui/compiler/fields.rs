use ringleader::{Buffer, data, task};

struct Connection;

#[data]
#[derive(Debug)]
struct Session {
    id: u64,
    opened: std::time::Instant,
    name: String,
}

#[data]
enum Event {
    Closed,
    Opened(u8, Vec<Connection>),
}

#[data]
struct Foreign {
    settings: serde_json::Value,
}

#[data]
#[derive(Clone, Copy)]
struct Point {
    x: f32,
    y: f32,
}

#[task]
fn centre(_points: Buffer<Point>) {}

#[task]
fn open(session: Session, _event: Event) -> Session {
    session
}

fn main() {
    let _job = |session| open::job(session, Event::Closed);
}
