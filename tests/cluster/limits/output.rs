//! How much a worker may print.

use std::sync::mpsc;

use crate::common::*;

#[test]
fn a_worker_may_print_a_mebibyte_before_it_greets() {
    capped(|| {
        let start = |bytes: usize, then: &str| {
            let script = format!("head -c {bytes} /dev/zero; exec {then}");
            let arguments = ["-c".into(), script.into(), std::env::current_exe().unwrap()];
            local(1).program("sh").args(arguments).allow_other_builds().start()
        };
        fails(start(MIB + 1, "sleep 1000"), ErrorKind::Launch, &["printed more than 1 MiB"]);
        // The harness adds a line of its own.
        let cluster = start(MIB - 100, "\"$0\" --exact --nocapture ringleader_worker").unwrap();
        assert_eq!(cluster.pool().call(add::job(1, 2)).unwrap(), 3);
    });
}

#[test]
fn a_line_of_64_kib_is_whole() {
    #[task]
    fn print(len: usize) {
        println!("{}", "x".repeat(len));
    }
    capped(|| {
        let (sender, lines) = mpsc::channel();
        let (cluster, worker) =
            with_worker(local(1).on_output(move |line| sender.send(line.bytes.len()).unwrap()));
        for (len, pieces) in [(65_536, &[65_536][..]), (65_537, &[65_536, 1])] {
            worker.call(print::job(len)).unwrap();
            cluster.flush_output();
            assert_eq!(lines.try_iter().collect::<Vec<_>>(), pieces);
        }
    });
}
