//! Prints ringleader's figures beside those of its references, from alternating samples.
//!
//! `cargo run --release --manifest-path benches/peers/Cargo.toml -- [ROW...]` runs the rows whose
//! names contain one of the arguments, or all of them. `--chart FILE` before them also draws the
//! first row.

mod bare;
mod bridged;
mod chart;
mod graphs;
mod growth;
mod helper;
mod iceoryx;
mod ipc;
mod measure;
mod ordinary;
mod ours;
mod processes;
mod rows;
mod rpc;
mod scripted;
mod streams;
mod table;

fn main() {
    ringleader::init();
    procspawn::init();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [helper::FLAG, "bare", ref rest @ ..] => bare::serve(rest),
        [helper::FLAG, "far", wait] => bare::relay_far(wait),
        [helper::FLAG, "iceoryx-topics", name] => iceoryx::serve_topics(name),
        [helper::FLAG, "iceoryx", ref rest @ ..] => iceoryx::serve(rest),
        [helper::FLAG, "ipc", name] => ipc::serve(name),
        [helper::FLAG, "tarpc", path] => rpc::serve(path),
        [helper::FLAG, "tarpc-tcp"] => rpc::serve_tcp(),
        [helper::FLAG, "bridge", key, mode] => bridged::serve(key, mode),
        [helper::FLAG, "sink"] => bridged::sink(),
        [helper::FLAG, "busy"] => processes::stay_busy(),
        ["--chart", path, ref filters @ ..] => {
            let first = table::print(rows::all(), filters).expect("no row has that name");
            chart::draw(path, &first).unwrap();
            scripted::print_python_pools(filters);
        }
        ref filters => {
            table::print(rows::all(), filters);
            scripted::print_python_pools(filters);
        }
    }
}
