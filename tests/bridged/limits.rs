//! Both sides of the limits of bridges and launchers in `docs/limits.md`, under a cap on memory.

use std::io::{ErrorKind::WouldBlock, Read};
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ringleader::Host;
use ringleader::launcher::{Command, MachineFile};
use ringleader::status::named_clusters;

use crate::common::*;
use crate::launchers::{host, own_executable};
use crate::refusals::BANNER;
use crate::stand::{Stand, on};

#[test]
fn a_heartbeat_timeout_is_at_least_10_ms() {
    capped(|| {
        let mut stand = Stand::new(&[]);
        // A setting that is allowed gets as far as the missing bridge.
        stand.kill();
        let start = |nanos| {
            local(0).connect(stand.host().heartbeat_timeout(Duration::from_nanos(nanos))).start()
        };
        fails(start(9_999_999), ErrorKind::Invalid, &["heartbeat_timeout", "at least 10 ms"]);
        fails(start(10_000_000), ErrorKind::Launch, &["refused"]);
    });
}

#[test]
fn the_65th_caller_without_the_key_displaces_the_first() {
    capped(|| {
        let (stand, began) = (Stand::new(&[]), Instant::now());
        let call = || {
            let mut stream = TcpStream::connect(stand.address).unwrap();
            stream.read_exact(&mut [0; BANNER]).unwrap();
            stream
        };
        let is_open = |mut stream: &TcpStream| {
            stream.set_nonblocking(true).unwrap();
            stream.read(&mut [0]).is_err_and(|it| it.kind() == WouldBlock)
        };
        // On a machine that stalls, their time may be up.
        let are_open = |streams: &[_]| {
            streams.iter().all(is_open) || began.elapsed() >= Duration::from_secs(5)
        };
        let mut callers: Vec<_> = (0..64).map(|_| call()).collect();
        assert!(are_open(&callers));
        callers.push(call());
        until(|| !is_open(&callers[0]));
        assert!(are_open(&callers[1..]));
    });
}

/// Each host of a cluster is a client of its own.
fn clients(stand: &Stand, numbers: std::ops::Range<usize>) -> impl Iterator<Item = Host> {
    numbers.map(|number| stand.host().name(number.to_string()).workers(0))
}

#[test]
fn a_bridge_raises_its_limit_on_descriptors_for_its_clients() {
    capped(|| {
        let stand = Stand::behind(&["sh", "-c", "ulimit -Sn 200; exec \"$@\"", "sh"], &[]);
        let cluster = local(0).start().unwrap();
        for client in clients(&stand, 0..60) {
            cluster.connect(client).unwrap();
        }
        assert_eq!(stand.host().ping().unwrap().clients, 60);
    });
}

#[test]
#[ignore = "it makes 1,040 sessions, and needs `ulimit -Hn` of 16,000"]
fn a_bridge_has_1024_clients() {
    capped_at(1024, || {
        let stand = Stand::behind(&["sh", "-c", "ulimit -Sn 1024; exec \"$@\"", "sh"], &[]);
        let cluster = local(1).skip_failed_hosts().start().unwrap();
        for client in clients(&stand, 0..1008) {
            cluster.connect(client).unwrap();
        }
        // These race for the last places.
        cluster.connect_all(clients(&stand, 1008..1040)).unwrap();
        assert_eq!(
            (stand.host().ping().unwrap().clients, cluster.failed_hosts().len()),
            (1024, 16)
        );
        fails(local(0).connect(stand.host()).start(), ErrorKind::Refused, &["1024 clients"]);
        let worker = cluster.add_workers_on("0", 1).unwrap().remove(0);
        assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
    });
}

#[test]
#[ignore = "it takes seconds of CPU"]
fn a_value_takes_262_144_buffers_to_another_host() {
    #[task]
    fn count(buffers: Vec<Buffer<u8>>) -> usize {
        buffers.len()
    }
    capped_at(512, || {
        let stand = Stand::new(&[]);
        let (_cluster, worker) = on(stand.host());
        let call =
            |len| worker.call(count::job((0..len).map(|_| new_buffer(1, 0).unwrap()).collect()));
        fails(call(262_145), ErrorKind::TooLarge, &["at most 262144 buffers"]);
        assert_eq!(call(262_144).unwrap(), 262_144);
    });
}

#[test]
#[ignore = "it takes seconds of CPU"]
fn a_host_keeps_copies_of_4096_buffers() {
    capped_at(512, || {
        // A shorter one travels in its frame, and is not kept.
        const LEN: usize = (16 << 10) + 1;
        let stand = Stand::new(&[]);
        let (host, tap) = stand.tapped();
        let (_cluster, worker) = on(host);
        let crosses = |buffer: &Buffer<u8>| {
            let before = tap.bytes();
            assert!(worker.call(is_all::job(buffer.clone(), 1)).unwrap());
            tap.bytes() - before >= LEN
        };
        let buffers: Vec<_> = (0..4097).map(|_| new_buffer(LEN, 1).unwrap()).collect();
        assert!(buffers[..4096].iter().all(crosses) && !crosses(&buffers[0]));
        assert!(crosses(&buffers[4096]) && !crosses(&buffers[1]) && crosses(&buffers[0]));
    });
}

#[test]
fn a_worker_waits_while_64_kib_of_its_output_are_on_their_way() {
    #[task]
    fn print(kibibytes: usize) {
        (0..kibibytes).for_each(|_| println!("{}", "x".repeat(1023)));
    }
    capped(|| {
        let (stand, gate, (sender, lines)) = (Stand::new(&[]), Gate::new(), mpsc::channel());
        let mut path = Some(gate.path());
        let (cluster, worker) =
            with_worker(local(0).connect(stand.host()).on_output(move |line| {
                path.take().as_deref().map(pass);
                sender.send(line.bytes.len()).unwrap();
            }));
        worker.call(print::job(1)).unwrap();
        let held = gate.arrival();
        worker.call(print::job(63)).unwrap();
        // The pipes at both ends hold some more.
        let mut flood = worker.spawn(print::job(1024));
        assert!(flood.wait_timeout(10 * BRIEF).is_none());
        drop(held);
        flood.wait().unwrap();
        cluster.flush_output();
        assert_eq!(lines.try_iter().collect::<Vec<_>>(), [1023; 1088]);
    });
}

/// Only a host's name can make a few workers fill it.
#[test]
fn a_status_page_has_4_mib() {
    capped(|| {
        let (log, stand) = (Transcript::of_tracing(), Stand::new(&[]));
        let name = format!("page of {}", std::process::id());
        for (len, is_published) in [(4 * MIB - 1024, true), (4 * MIB, false)] {
            let host = stand.host().name("h".repeat(len));
            let (_cluster, worker) = with_worker(local(0).name(&name).connect(host));
            let found = named_clusters().unwrap().iter().any(|it| it.name.as_ref() == Some(&name));
            assert_eq!((found, log.text().is_empty()), (is_published, is_published));
            assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
        }
        assert_mentions(log.text(), &["has no status page", "4 MiB"]);
    });
}

#[test]
fn an_error_has_8_kib_of_a_launchers_output() {
    capped(|| {
        for len in [8192, 8193] {
            let text = format!("<{}>", "x".repeat(len - 2));
            let launcher = Command::new(["sh", "-c", &format!("printf '{text}' >&2; exit 3")]);
            let start = local(0).connect(host("pod", launcher.program(own_executable()))).start();
            let error = fails(start, ErrorKind::Launch, &["host `pod`"]);
            assert_eq!(error.stderr(), Some(&text[len - 8192..]));
        }
    });
}

#[test]
fn a_launcher_that_stays_is_asked_to_end_and_then_killed() {
    capped(|| {
        let (log, gate) = (Log::new(), Gate::new());
        let script = format!(
            "echo $$ >{log:?}; trap 'echo 15 >>{log:?}' TERM; \"$0\"; for _ in 1 2 3; do read _ <{:?}; done",
            gate.path(),
            log = log.path(),
        );
        drop(on(host("pod", Command::new(["sh", "-c", &script]).program(own_executable()))));
        until(|| has_ended(log.lines()[0] as u32));
        assert_eq!(log.lines()[1..], [15]);
    });
}

#[test]
fn a_machine_file_has_4_mib_and_4096_workers_a_host() {
    capped(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |entries: &str, len: usize| {
            std::fs::write(&file, entries.to_owned() + &"#".repeat(len - entries.len())).unwrap();
            MachineFile::read(file.path())
        };
        fails(read("node\n", 4 * MIB + 1), ErrorKind::TooLarge, &["4 MiB"]);
        fails(read("4097*node\n", 99), ErrorKind::Invalid, &["1 to 4096"]);
        fails(read("4096*node\nnode\n", 99), ErrorKind::Invalid, &["at most 4096"]);
        let most = read("4096*one\n4095*other\nother\n", 4 * MIB).unwrap();
        assert_eq!(most.to_string(), "4096*one\n4096*other\n");
    });
}
