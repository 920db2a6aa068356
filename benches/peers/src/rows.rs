//! What is measured, against what, and the ratio that ringleader aims for.

use crate::bare::{Client, Wait, chain, relayed};
use crate::bridged::{self, Traffic};
use crate::measure::{self, Sample};
use crate::processes::{self, beside_busy_loops, on_one_core};
use crate::rpc::Load;
use crate::scripted::{JULIA, PYTHON};
use crate::table::Figure::{self, Cpu, P50, P99, Rate};
use crate::table::Row;
use crate::{graphs, growth, iceoryx, ipc, ordinary, ours, rpc, streams};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn bare(wait: Wait) -> Sample {
    let mut client = Client::new(wait, 0);
    measure::latency(|| client.call())
}

fn bare_bytes(len: usize) -> Sample {
    let (mut client, bytes) = (Client::new(Wait::Spin, len), vec![1; len]);
    measure::latency(|| client.call_with(&bytes))
}

fn bare_together() -> Sample {
    let mut clients = [(); 2].map(|()| Client::new(Wait::SpinThenYield, 0));
    measure::latency(|| {
        clients.iter_mut().for_each(Client::send);
        clients.iter().for_each(Client::receive);
    })
}

fn bare_arrivals(wait: Wait, rate: u32) -> Sample {
    let mut client = Client::new(wait, 0);
    measure::arrivals(rate, client.server.pid(), || client.call())
}

fn arrivals(name: &str, rate: u32) -> Row {
    Row::new(format!("{name} calls a second"), move || ours::arrivals(rate))
        .against("floor: spinning on one line", move || bare_arrivals(Wait::Spin, rate), &[])
        .against("plain futex", move || bare_arrivals(Wait::Futex, rate), &[])
        .against("iceoryx2", move || iceoryx::arrivals(rate), &[])
}

fn call(name: &str, idle_workers: usize) -> Row {
    Row::new(name, move || ours::call(idle_workers))
        .against("floor: spinning on one line", || bare(Wait::Spin), &[(P50, 1.5)])
        .against("iceoryx2", || iceoryx::add(1), &[(P50, 1.0 / 3.0), (P99, 0.5)])
}

fn beside_plain_call(name: &str, sample: fn() -> Sample, most: f64) -> Row {
    Row::new(name, sample).against("a plain call", || ours::call(0), &[(P50, most)])
}

fn buffer(size: &str, len: usize) -> Row {
    // Its pool holds several requests, which at the largest size would not fit in memory.
    let loan = move || iceoryx::loan(len.min(16 * MIB));
    Row::new(format!("buffer of {size}"), move || ours::buffer(len)).against(
        "iceoryx2 loan",
        loan,
        &[(P50, 2.0 / 3.0)],
    )
}

fn bytes(size: &str, len: usize) -> Row {
    Row::new(format!("slice of {size}"), move || ours::bytes(len))
        .against("floor: memcpy and read", move || bare_bytes(len), &[(P50, 1.25)])
        .against("ipc-channel", move || ipc::bytes(len), &[])
}

fn map(micros: u64, least: f64) -> Row {
    Row::new(format!("map of {micros} µs jobs"), move || ours::map(micros, false))
        .against("rayon", move || processes::rayon_map(micros), &[(Rate, least)])
        .against("procspawn pool", move || processes::procspawn_map(micros), &[])
        .beside(&[JULIA, PYTHON], &format!("map {micros}"))
}

fn asynchronous(name: &str, load: Load, goal: (Figure, f64)) -> Row {
    Row::new(name, move || ours::call_async(load)).against("tarpc", move || rpc::add(load), &[goal])
}

fn bridged_buffers(name: &str, traffic: Traffic, least: f64) -> Row {
    Row::new(format!("64 MiB through two bridges, {name}"), move || bridged::buffers(traffic))
        .against("bare TCP", bridged::raw_buffers, &[(Rate, least)])
}

pub fn all() -> Vec<Row> {
    vec![
        call("one call", 0)
            .against("iceoryx2 publish-subscribe", iceoryx::add_through_topics, &[])
            .against("ipc-channel", || ipc::bytes(16), &[])
            .beside(&[JULIA, PYTHON], "call"),
        Row::new("call by the machine's state", || ours::call(0))
            .against("floor: spinning on one line", || bare(Wait::Spin), &[(P50, 1.5)])
            .by_state(),
        call("call with 64 idle workers", 64),
        Row::new("call through a pool", ours::pool_call).against(
            "floor: spinning on one line",
            || bare(Wait::Spin),
            &[],
        ),
        beside_plain_call("pool call with a timeout and a retry", ours::guarded_pool_call, 1.5),
        Row::new("pool call with a timeout, saved if it fails", ours::saved_pool_call).against(
            "with a retry instead",
            ours::guarded_pool_call,
            &[],
        ),
        beside_plain_call("call with a buffer", || ours::buffer(KIB), 2.0),
        beside_plain_call("call that fails", ours::failing_call, 4.0),
        beside_plain_call("keep, then fetch", ours::keep_and_fetch, 8.0),
        beside_plain_call("actor's method", ordinary::method, 1.25),
        beside_plain_call("closure", ordinary::closure, 1.25),
        Row::new("call with a shared map of 10,000 entries", ordinary::shared_map).against(
            "a call with a buffer",
            || ours::buffer(KIB),
            &[(P50, 1.25)],
        ),
        Row::new("256 calls in flight", || ours::pipelined(256)).against(
            "iceoryx2, 4 in flight",
            || iceoryx::add(4),
            &[(Rate, 8.0)],
        ),
        buffer("1 KiB", KIB),
        buffer("1 MiB", MIB),
        buffer("1 GiB", 1024 * MIB),
        bytes("1 MiB", MIB),
        bytes("64 MiB", 64 * MIB),
        Row::new("call on one core", || on_one_core(|| ours::call(0))).against(
            "plain futex",
            || on_one_core(|| bare(Wait::Futex)),
            &[(P50, 1.5)],
        ),
        Row::new("two workers together", ours::two_together).against(
            "spin, then yield",
            bare_together,
            &[(P50, 1.5)],
        ),
        Row::new("call beside two busy loops", || beside_busy_loops(|| ours::call(0)))
            .against(
                "30 µs spin, then futex",
                || beside_busy_loops(|| bare(Wait::SpinThenFutex)),
                &[(Rate, 1.0 / 3.0)],
            )
            .against("plain futex", || beside_busy_loops(|| bare(Wait::Futex)), &[]),
        Row::new("a call every 5 ms", || ours::arrivals(200)).against(
            "plain futex",
            || bare_arrivals(Wait::Futex, 200),
            &[(Cpu, 1.5)],
        ),
        arrivals("1,000", 1_000),
        arrivals("100,000", 100_000),
        arrivals("1,000,000", 1_000_000),
        Row::new("start to first result", ours::first_result)
            .against("procspawn", processes::procspawn_start, &[(P50, 1.5)])
            .beside(&[JULIA, PYTHON], "start"),
        Row::new("SIGKILL to error", || ours::kill(0))
            .against("waitpid", processes::waitpid, &[(P50, 2.0)])
            .beside(&[JULIA, PYTHON], "kill"),
        Row::new("SIGKILL to error, with 1 GiB", || ours::kill(1024 * MIB)).against(
            "a small worker",
            || ours::kill(0),
            &[(P50, 3.0)],
        ),
        Row::new("call with guard_memory", ours::call_with_guarded_memory).against(
            "without",
            || ours::call(0),
            &[],
        ),
        Row::new("1 MiB lent and returned, with guard_memory", || ours::lent_buffer(true)).against(
            "without",
            || ours::lent_buffer(false),
            &[],
        ),
        Row::new("crash to next result, with a state of 300 ms and a standby", || {
            ours::recovery(true)
        })
        .against("with neither", || ours::recovery(false), &[(P50, 0.5)]),
        map(10, 0.9),
        map(1, 0.9),
        Row::new("map of 1 µs jobs with timeouts", || ours::map(1, true)).against(
            "rayon",
            || processes::rayon_map(1),
            &[(Rate, 0.8)],
        ),
        Row::new("map_range of 1,000,000 items of 20 ns", ordinary::map_range).against(
            "rayon",
            ordinary::rayon_range,
            &[(P50, 1.5)],
        ),
        Row::new("for_each_chunk over 64 MiB", ordinary::for_each_chunk).against(
            "rayon",
            ordinary::rayon_chunks,
            &[(P50, 1.1)],
        ),
        Row::new("channel that its consumer owns", || streams::channel(true))
            .against("crossbeam, between threads", streams::crossbeam, &[(Rate, 1.0)])
            .beside(&[JULIA], "channel"),
        Row::new("channel that its producer owns", || streams::channel(false)).against(
            "one that its consumer owns",
            || streams::channel(true),
            &[(Rate, 0.5)],
        ),
        Row::new("item for one of 3,000 async receivers", || growth::item_among(3000)).against(
            "one of 300",
            || growth::item_among(300),
            &[(P50, 1.5)],
        ),
        Row::new("CPU for a death among 500,000 references", || growth::death_among(500_000))
            .against("among 5,000", || growth::death_among(5000), &[(P50, 3.0)]),
        Row::new("2,000,000 queued pool jobs", || growth::queue_of(2_000_000)).against(
            "200,000",
            || growth::queue_of(200_000),
            &[(Rate, 10.0 / 12.0)],
        ),
        Row::new("pipeline of 3 stages, 1 MiB in flight", streams::pipeline)
            .against("bare chain: spin, then yield", || chain(Wait::SpinThenYield), &[(P50, 1.5)])
            .against("bare chain: plain futex", || chain(Wait::Futex), &[(P50, 1.5)]),
        Row::new("small items through 3 stages", || graphs::three_stages(false)).against(
            "3 threads and crossbeam",
            graphs::three_threads,
            &[(Rate, 0.3)],
        ),
        Row::new("the same with a checkpointed stage", || graphs::three_stages(true)).against(
            "3 threads and crossbeam",
            graphs::three_threads,
            &[(Rate, 0.2)],
        ),
        Row::new("market example", graphs::market).against(
            "its twin on threads",
            graphs::market_on_threads,
            &[(P50, 1.0), (P99, 1.25)],
        ),
        Row::new("topic, there and back", graphs::topic_round_trip).against(
            "iceoryx2 publish-subscribe",
            iceoryx::add_through_topics,
            &[(P50, 2.0 / 3.0)],
        ),
        Row::new("topic of 1 MiB items, 4 subscribers", || graphs::large_items(4)).against(
            "1 subscriber",
            || graphs::large_items(1),
            &[(Rate, 0.5)],
        ),
        Row::new("call through two bridges", bridged::call)
            .against(
                "bare relays: spin, then yield",
                || relayed(Wait::SpinThenYield),
                &[(P50, 1.25)],
            )
            .against("bare relays: plain futex", || relayed(Wait::Futex), &[(P50, 1.25)])
            .against("tarpc on TCP", || rpc::add_over_tcp(Load::OneAtATime), &[(P50, 1.0)]),
        Row::new("256 in flight through two bridges", || bridged::pipelined(256)).against(
            "tarpc on TCP",
            || rpc::add_over_tcp(Load::Tasks(256)),
            &[(Rate, 4.0)],
        ),
        Row::new("small items through a stage on another host", bridged::stage).against(
            "256 calls in flight there",
            || bridged::pipelined(256),
            &[(Rate, 0.5)],
        ),
        bridged_buffers("plain", Traffic::Plain, 0.7),
        bridged_buffers("encrypted", Traffic::Encrypted, 0.4),
        Row::new("call beside 64 MiB through two bridges", bridged::call_beside_buffers).against(
            "the median of one such buffer",
            bridged::one_buffers_time,
            &[(P99, 0.1)],
        ),
        asynchronous("async call", Load::OneAtATime, (P50, 0.25)),
        asynchronous("256 async tasks calling", Load::Tasks(256), (Rate, 5.0)),
        asynchronous("256 async futures in one stream", Load::Futures(256), (Rate, 5.0)),
    ]
}
