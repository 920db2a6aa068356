//! Another program that has one of the leader's tasks, with one field changed.

#[ringleader::data]
struct Point {
    x: f32,
    y: i32,
}

#[ringleader::task(name = "first_x")]
fn first_x(points: Vec<Point>) -> f32 {
    points[0].x
}

#[tokio::main]
#[ringleader::main]
async fn main() {}
