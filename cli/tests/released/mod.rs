//! The subcommands, flags and JSON fields of the release 0c7c593. More may be added; these keep
//! their meaning.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use ringleader::{Cluster, Host, Key, task};
use serde_json::Value;

use crate::programs::{Running, run};
use crate::support::*;
use crate::{busy_cluster, parent, ringleader, stand};

/// A folder with the file `key`, and this executable as `mine`.
fn folder_with_key() -> (tempfile::TempDir, Key) {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(run(&mut ringleader(folder.path(), "keygen key")).0, Some(0));
    std::os::unix::fs::symlink(std::env::current_exe().unwrap(), folder.path().join("mine"))
        .unwrap();
    let key = Key::read(folder.path().join("key")).unwrap();
    (folder, key)
}

#[test]
fn every_subcommand_has_its_flags() {
    let bridge = "--listen --key-file --plain --program --accept-programs --store --store-limit \
                  --shared --socket";
    for (subcommand, flags) in [
        ("ps", "--json"),
        ("top", ""),
        ("bench", "--json"),
        ("keygen", ""),
        ("bridge", bridge),
        ("ping", "--key-file --plain"),
        ("hosts", ""),
        ("completions", ""),
    ] {
        let (code, help, _) = run(&mut ringleader(Path::new("/"), &format!("{subcommand} --help")));
        assert_eq!(code, Some(0), "{subcommand}");
        for flag in flags.split_whitespace() {
            assert!(help.split_whitespace().any(|word| word == flag), "{subcommand} {flag}");
        }
    }
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = run(&mut ringleader(Path::new("/"), &format!("completions {shell}"))).1;
        assert_mentions(script, &["keygen"]);
    }
    for arguments in ["-h", "-V", "help bridge"] {
        assert_eq!(run(&mut ringleader(Path::new("/"), arguments)).0, Some(0), "{arguments}");
    }
}

#[test]
fn the_key_file_comes_from_the_flag_or_else_the_environment() {
    let (folder, _) = folder_with_key();
    let with = |file, arguments: &str| {
        let mut command = ringleader(folder.path(), arguments);
        command.env("RINGLEADER_KEY_FILE", file);
        command
    };
    let (_bridge, address) = stand(&mut with("key", "bridge --listen 0"));
    assert_eq!(run(&mut with("key", &format!("ping {address}"))).0, Some(0));
    assert_eq!(run(&mut with("none", &format!("ping {address} --key-file key"))).0, Some(0));
}

#[test]
fn plain_is_chosen_on_both_sides() {
    let (folder, _) = folder_with_key();
    let (_bridge, address) =
        stand(&mut ringleader(folder.path(), "bridge --listen 0 --key-file key --plain"));
    let ping = |flag| {
        run(&mut ringleader(folder.path(), &format!("ping {address} --key-file key{flag}"))).0
    };
    assert_eq!([ping(" --plain"), ping("")], [Some(0), Some(1)]);
}

#[test]
fn the_default_address_is_loopback_with_port_7464() {
    // For a network of its own.
    among_hosts("1", || {
        let (folder, _) = folder_with_key();
        let (_bridge, address) = stand(&mut ringleader(folder.path(), "bridge --key-file key"));
        assert_eq!(address, "127.0.0.1:7464");
        assert_eq!(run(&mut ringleader(folder.path(), "ping 127.0.0.1 --key-file key")).0, Some(0));
    });
}

#[test]
fn shared_and_socket_offer_one_worker_to_all_clients() {
    let (folder, key) = folder_with_key();
    // A shared worker gets no arguments from its clients, and a test harness needs some.
    let (script, harness) = (folder.path().join("worker"), "--exact --nocapture ringleader_worker");
    shell(&format!("echo '#!/bin/sh\nexec ./mine {harness}' >{script:?}; chmod +x {script:?}"));
    let pid_on = |host| Cluster::builder().connect(host).start().unwrap().workers()[0].pid();
    let arguments = "bridge --listen 0 --key-file key --program worker --shared";
    let (_bridge, address) = stand(&mut ringleader(folder.path(), arguments));
    let host = || Host::bridge(&address, &key);
    assert_eq!(pid_on(host().shared()), pid_on(host().shared()));

    let arguments = "bridge --program worker --socket socket";
    let (bridge, mut lines) = Running::start(&mut ringleader(folder.path(), arguments));
    assert_eq!(lines.next().unwrap(), "listening on \"socket\"");
    let client = Cluster::builder().connect(Host::socket(folder.path().join("socket")));
    assert_eq!(client.start().unwrap().pool().call(parent::job()).unwrap(), bridge.0.id());
}

#[test]
fn store_limit_counts_in_1024s_unless_its_unit_is_decimal() {
    let (folder, key) = folder_with_key();
    let artifact = folder.path().join("artifact");
    fs::write(&artifact, vec![0; 3 << 20]).unwrap();
    let bridge = |size| {
        let arguments = "bridge --listen 0 --key-file key --program mine --store store";
        let mut command = ringleader(folder.path(), arguments);
        command.arg(format!("--store-limit={size}"));
        command
    };
    for (size, bytes) in [
        ("0", 0),
        ("+7", 7),
        ("12b", 12),
        ("1k", 1024),
        ("1K", 1024),
        ("1kib", 1024),
        ("1KB", 1000),
        ("0.7K", 716),
        ("2.K", 2048),
        (".5M", 1 << 19),
        (" 1.5 MiB ", 3 << 19),
        ("2mb", 2_000_000),
        ("0.001G", 1_073_741),
        ("0.001GiB", 1_073_741),
        ("0.001GB", 1_000_000),
        ("0.000001T", 1_099_511),
        ("0.000001TiB", 1_099_511),
        ("0.000001TB", 1_000_000),
    ] {
        let (_bridge, address) = stand(&mut bridge(size));
        let host = Host::bridge(address, &key).workers(1);
        let refusal = Cluster::builder().artifact("it", &artifact).connect(host).start();
        assert_mentions(refusal.unwrap_err(), &[&format!("the limit is {bytes},")]);
    }
    for size in ["", "M", "-1", "1 iB", "1 MM", "1é", "inf", "99999999999T"] {
        assert_eq!(run(&mut bridge(size)).0, Some(2), "{size}");
    }
}

#[track_caller]
fn number(object: &Value, field: &str) -> f64 {
    object[field].as_f64().unwrap_or_else(|| panic!("`{field}` is no number in {object}"))
}

#[track_caller]
fn integer(object: &Value, field: &str) -> u64 {
    object[field].as_u64().unwrap_or_else(|| panic!("`{field}` is no integer in {object}"))
}

/// Asserts that the percentiles rise, from `least` to at most `most` seconds.
#[track_caller]
fn assert_seconds(latency: &Value, fields: [&str; 4], least: f64, most: f64) {
    let [a, b, c, d] = fields.map(|field| number(latency, field));
    assert!([least, a, b, c, d, most].is_sorted(), "{latency}");
}

fn ps(name: &str) -> Value {
    let text = run(&mut ringleader(Path::new("/"), "ps --json")).1;
    let clusters: Vec<Value> = serde_json::from_str(&text).unwrap();
    clusters.into_iter().find(|it| it["name"] == name).unwrap()
}

#[test]
fn ps_gives_its_fields_in_seconds_and_bytes() {
    #[task]
    fn nap(millis: u64) -> u64 {
        std::thread::sleep(Duration::from_millis(millis));
        millis
    }
    #[task]
    fn buffer() -> ringleader::Result<ringleader::Buffer<u8>> {
        Ok(ringleader::BufferMut::zeroed(1 << 20)?.freeze())
    }
    const PERCENTILES: [&str; 4] = ["p50", "p90", "p99", "max"];
    let (name, began) = (format!("fields {}", std::process::id()), Instant::now());
    let cluster = busy_cluster(&name);
    let workers = cluster.workers();
    let _queued = workers[0].spawn(nap::job(0));
    let _held = workers[1].call(buffer::job()).unwrap();
    let pipeline = cluster.pipeline().then(nap::stage()).start().unwrap();
    pipeline.send(50).unwrap();
    pipeline.recv().unwrap().unwrap();
    let mut found = Value::Null;
    until(|| {
        found = ps(&name);
        found["pipelines"][0]["finished"] == 1 && found["workers"][2]["calls"] == 1
    });
    // The histograms round up a little.
    let elapsed = began.elapsed().as_secs_f64() * 1.1;

    assert_eq!(found["pid"], std::process::id());
    assert!((0.05..elapsed).contains(&number(&found, "uptime")));
    assert!((0.0..elapsed).contains(&number(&found, "age")));
    let [busy, idle, stage] = &found["workers"].as_array().unwrap()[..] else { panic!("{found}") };
    for (fields, worker) in [busy, idle].into_iter().zip(&workers) {
        assert!(fields["id"] == worker.id().get() && fields["pid"] == worker.pid());
        assert!(fields["host"] == "local" && integer(fields, "restarts") == 0);
        assert!(number(fields, "rate") >= 0.0 && (0.0..8.0).contains(&number(fields, "cpu")));
        assert!(integer(fields, "memory") > 64 << 10);
    }
    assert!(busy["state"] == "running" && busy["task"] == "command::wait_to_be_stopped");
    assert!((0.05..elapsed).contains(&number(busy, "running_for")));
    assert_eq!([integer(busy, "queued"), integer(busy, "calls")], [1, 0]);
    assert_eq!([integer(idle, "queued"), integer(idle, "calls")], [0, 1]);
    assert!(idle["state"] == "idle" && integer(idle, "shared") >= 1 << 20);
    assert_eq!([idle.get("task"), idle.get("running_for")], [Some(&Value::Null); 2]);
    assert_seconds(&stage["latency"], PERCENTILES, 0.045, elapsed);

    let pipeline = &found["pipelines"][0];
    assert!(integer(pipeline, "slowest") == 0 && (0.0..=20.0).contains(&number(pipeline, "rate")));
    let first = &pipeline["stages"][0];
    assert!(first["task"].as_str().unwrap().ends_with("::nap") && integer(first, "queued") == 0);
    assert_eq!(first["workers"], Value::from_iter([stage["id"].clone()]));
    assert_seconds(&first["latency"], PERCENTILES, 0.045, elapsed);
}

#[test]
fn bench_gives_its_fields_in_seconds_and_bytes() {
    let began = Instant::now();
    let (code, text, _) = run(&mut ringleader(Path::new("/"), "bench --json"));
    let figures: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(code, Some(0));
    let pinned = (integer(&figures, "cpus") > 1).then_some("call_pinned");
    for name in ["floor", "call", "call_sleeping", "call_after_pause"].into_iter().chain(pinned) {
        let fields = ["p50", "p90", "p99", "p99.9"];
        assert_seconds(&figures["latency"][name], fields, 1e-9, began.elapsed().as_secs_f64());
    }
    assert!(["in_flight", "map"].iter().all(|it| number(&figures["throughput"], it) > 0.0));
    let rows = figures["bandwidth"].as_array().unwrap();
    assert!(rows.len() >= 6 && rows.iter().any(|row| integer(row, "bytes") >= 1 << 20));
    assert!(rows.iter().all(|row| number(row, "slice") > 0.0 && number(row, "buffer") > 0.0));
    assert!(figures["advice"].as_array().unwrap().iter().all(Value::is_string));
    assert_mentions(&figures["advice"], &["WaitPolicy", "pin"]);
}
