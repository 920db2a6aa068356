//! What workers print reaches a callback line by line.

use std::io::Write;
use std::sync::mpsc;

use ringleader::OutputStream::{self, Stderr, Stdout};

use crate::common::*;

#[task]
fn print(out: &[u8], err: &[u8]) {
    std::io::stdout().write_all(out).unwrap();
    std::io::stderr().write_all(err).unwrap();
}

fn listening() -> (Cluster, Worker, mpsc::Receiver<(OutputStream, Vec<u8>)>) {
    let (sender, lines) = mpsc::channel();
    let (cluster, worker) = with_worker(builder(1).on_output(move |line| {
        assert_eq!(line.worker.get(), 2);
        sender.send((line.stream, line.bytes.to_vec())).unwrap();
    }));
    (cluster, worker, lines)
}

#[test]
fn lines_arrive_whole_and_the_last_needs_no_newline() {
    let (cluster, worker, lines) = listening();
    worker.call(print::job(b"", b"in ")).unwrap();
    worker.call(print::job(b"", b"pieces\n\n\xff\n")).unwrap();
    cluster.flush_output();
    let expected = [&b"in pieces"[..], b"", b"\xff"].map(|line| (Stderr, line.to_vec()));
    assert_eq!(lines.try_iter().collect::<Vec<_>>(), expected);
    worker.call(print::job(b"unfinished", b"")).unwrap();
    drop(cluster);
    assert_eq!(lines.try_iter().collect::<Vec<_>>(), [(Stdout, b"unfinished".to_vec())]);
}

#[test]
fn a_line_that_c_has_printed_outlives_a_crash() {
    #[task]
    fn print_in_c_and_crash() {
        // SAFETY: the text ends with a NUL.
        unsafe { libc::puts(c"from C".as_ptr()) };
        std::process::abort()
    }
    let (cluster, worker, lines) = listening();
    fails(worker.call(print_in_c_and_crash::job()), ErrorKind::WorkerDied, &[]);
    drop(cluster);
    assert_eq!(lines.iter().collect::<Vec<_>>(), [(Stdout, b"from C".to_vec())]);
}

#[test]
fn an_endless_line_comes_in_pieces() {
    let (cluster, worker, lines) = listening();
    worker.call(print::job([vec![b'x'; 10 * MIB], vec![b'\n']].concat(), b"")).unwrap();
    drop(cluster);
    assert_eq!(lines.iter().map(|(_, line)| line.len()).collect::<Vec<_>>(), [64 << 10; 160]);
}

#[test]
fn a_death_is_noticed_while_the_callback_is_stuck() {
    let gate = Gate::new();
    let path = gate.path();
    let (_cluster, worker) = with_worker(builder(1).on_output(move |_| _ = pass(&path)));
    worker.call(print::job(b"", b"stuck on this\n")).unwrap();
    let _held = gate.arrival();
    fails(worker.call(crash::job()), ErrorKind::WorkerDied, &["stuck on this"]);
}

#[test]
fn progress_comes_as_it_is_drawn() {
    let (sender, lines) = mpsc::channel();
    let (cluster, worker) = with_worker(builder(1).on_output(move |line| {
        sender.send((line.text().into_owned(), line.is_progress)).unwrap();
    }));
    let passed_on = |text: &str| {
        worker.call(print::job(b"", text.as_bytes())).unwrap();
        cluster.flush_output();
        lines.try_iter().collect::<Vec<_>>()
    };
    assert_eq!(passed_on("1%\r"), [("1%\r".into(), true)]);
    assert_eq!(passed_on("2%"), [("2%".into(), true)]);
    assert_eq!(passed_on("\r3%"), [("\r3%".into(), true)]);
    assert_eq!(passed_on("\nnext "), [("".into(), false)]);
    assert_eq!(passed_on("line\r\n"), [("next line\r".into(), false)]);
    assert_eq!(passed_on("\rlast"), [("\rlast".into(), true)]);
    drop(cluster);
    assert_eq!(lines.try_iter().collect::<Vec<_>>(), [("".into(), false)]);
}
