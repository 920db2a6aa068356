use ringleader::{Cluster, task};

#[task]
fn add(a: u32, b: u32) -> u32 {
    a + b
}

fn main() {
    let cluster = Cluster::builder().start().unwrap();
    let _doubled = cluster.pool().map((0..9).map(|n: u32| move || n * 2));
    let _mapped = cluster.pool().map(|n: u32| n * 2);
    let _stage = add::stage();
}
