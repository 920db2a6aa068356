//! The examples, run as their users would.

use std::io::Write;
use std::net::TcpStream;

use tempfile::TempDir;

use crate::support::*;
use crate::{Running, command, run};

const SERVICE: &str = env!("CARGO_BIN_EXE_service");
const WORDCOUNT: &str = env!("CARGO_BIN_EXE_wordcount");

/// The same count by the shell's tools, over the files that are its arguments.
const REFERENCE: &str = r#"export LC_ALL=C
for file; do cat "$file"; echo; done | tr -s '[:space:]' '\n' | grep -av '^$' | sort | uniq -c |
    sort -s -k1,1nr | head -20 | sed 's/^ *//'"#;

#[test]
fn wordcount_agrees_with_the_shell() {
    let folder = tempfile::tempdir().unwrap();
    let mut state = 1_u64;
    let words = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let space = b" \t\n\x0b\x0c\r"[(state >> 20) as usize % 6];
        [vec![0xf0 + (state >> 60) as u8; 200], vec![space]].concat()
    });
    let files = [
        // Its words lie across the ends of slices and of a block.
        ("large", words.take(100_000).collect::<Vec<_>>().concat()),
        ("one long word", vec![b'w'; 17 << 20]),
        ("ties", b"b a\r\nb a \0 \0  unfinished".to_vec()),
        ("empty", Vec::new()),
    ];
    let unseen = [(".gitignore", b"ignored\n".to_vec()), ("ignored", b"no ".repeat(100))];
    for (name, text) in files.iter().chain(&unseen) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let (code, counted, report) = run(command(WORDCOUNT, &[]).current_dir(&folder));
    let mut reference = command("sh", &["-c", REFERENCE, "sh"]);
    let (_, expected, _) = run(reference.args(files.map(|file| file.0)).current_dir(&folder));
    assert_eq!((code, counted.lines().count()), (Some(0), 20));
    assert!(counted == expected);
    assert_mentions(report, &["in 4 files", "/s", "round trip"]);
}

#[test]
fn wordcount_reads_pipes_names_what_it_cannot_read_and_counts_the_rest() {
    let script = r#"echo 'b a b' | "$0" /no/such/file /dev/stdin /proc/self/mem"#;
    let (code, counted, report) = run(&mut command("sh", &["-c", script, WORDCOUNT]));
    assert_eq!((code, counted.as_str()), (Some(1), "2 b\n1 a\n"));
    assert_mentions(report, &["/no/such/file", "/proc/self/mem"]);
}

#[test]
fn the_test_runner_reports_each_failure_with_its_output() {
    let runner = |filters| run(&mut command(env!("CARGO_BIN_EXE_test_runner"), filters));
    let (code, stdout, stderr) = runner(&[]);
    assert_eq!(code, Some(1));
    assert_mentions(
        &stdout,
        &["panics ... FAILED (Panicked)", "miscounted", "    about to compare"],
    );
    assert_mentions(&stdout, &["hangs ... FAILED (TimedOut)", "killed\n    waiting for a reply"]);
    assert_mentions(&stdout, &["SIGSEGV", "    calling into a C library", "3 passed, 3 failed"]);
    assert!(!stdout.contains("not shown"));
    assert_eq!(stderr.matches("start ").count(), 6);
    assert_eq!([runner(&["passing"]).0, runner(&["nothing"]).0], [Some(0), Some(2)]);
}

/// It reads the response.
type Response = Box<dyn FnMut() -> String>;

/// Returns the service with its folder, and a function that sends a request.
fn service() -> ((Running, TempDir), impl Fn(String) -> Response) {
    let folder = tempfile::tempdir().unwrap();
    let (service, mut lines) = Running::start(command(SERVICE, &[]).current_dir(&folder));
    let address = lines.next().unwrap().split_once("//").unwrap().1.to_owned();
    let send = move |request: String| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        Box::new(move || std::io::read_to_string(&mut stream).unwrap()) as Response
    };
    ((service, folder), send)
}

#[test]
fn a_session_of_the_service_outlives_clients_that_hang_up_and_other_sessions() {
    let (_service, send) = service();
    let ask = |method: &str, name: &str, sql: &str| {
        send(format!(
            "{method} /sessions/{name} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{sql}",
            sql.len()
        ))
    };
    let names = ["a", "b", "c", "d"];
    for name in names {
        assert_mentions(ask("PUT", name, "")(), &["201"]);
        assert_mentions(
            ask("POST", name, &format!("create table t as select '{name}'"))(),
            &["200 OK"],
        );
    }
    let count = |limit| {
        format!(
            "with recursive n(i) as (values(1) union all select i + 1 from n limit {limit}) select count(*) from n"
        )
    };
    drop(ask("POST", "a", &count(100_000)));
    let mut endless = ask("POST", "d", &count(-1));
    assert_mentions(ask("PUT", "a", "")(), &["409"]);
    assert_mentions(ask("POST", "b", "select nothing")(), &["422", "syntax error"]);
    assert_mentions(
        ask("POST", "b", "attach ':memory:' as other")(),
        &["422", "too many attached"],
    );
    assert_mentions(endless(), &["504"]);
    assert_mentions(ask("POST", "d", "select 1")(), &["404"]);
    for name in &names[..3] {
        assert_mentions(
            ask("POST", name, "select *, 1.5, null from t")(),
            &[&format!("\n{name}|1.5|\n")],
        );
        assert_mentions(ask("DELETE", name, "")(), &["200 OK"]);
        assert_mentions(ask("POST", name, "select 1")(), &["404"]);
    }
}

/// Both are run as examples of the manual.
#[test]
fn the_port_of_the_rayon_program_changes_at_most_a_fifth_of_its_lines() {
    let programs = include_str!("../../../../docs/migrating.md").split("```rust\n").skip(1);
    let lines =
        |text: &'static str| text.lines().take_while(|&it| it != "```").filter(|it| !it.is_empty());
    let [rayon, port] = &programs.map(|it| lines(it).collect()).collect::<Vec<Vec<_>>>()[..] else {
        panic!("the page has not two programs");
    };
    let changed = port.iter().filter(|it| !rayon.contains(it)).count();
    assert!(changed > 0 && changed * 5 <= rayon.len(), "{changed} of {}", rayon.len());
}

#[test]
fn the_service_answers_while_its_parser_crashes_and_hangs() {
    let (_service, send) = service();
    let upload = |body: &str| {
        send(format!("POST /parse HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    };
    let mut hanging = upload("1, hang");
    for _ in 0..5 {
        let mut crashing = upload("crash");
        assert_mentions(upload("1, 2\n3.5")(), &["200 OK", "count 3, sum 6.5"]);
        assert_mentions(send("GET /health HTTP/1.1\r\n\r\n".into())(), &["200 OK"]);
        assert_mentions(crashing(), &["500", "SIGSEGV"]);
    }
    assert_mentions(upload("1, two")(), &["422", "field 2"]);
    assert_mentions(
        send("POST /parse HTTP/1.1\r\ncontent-length: 16777217\r\n\r\n".into())(),
        &["413"],
    );
    assert_mentions(hanging(), &["504"]);

    let crashed = upload("1, crash")();
    let (file, mut replay) = (crashed.split('"').nth(1).unwrap(), command(SERVICE, &[]));
    let status = replay.env("RINGLEADER_REPLAY", file).status().unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(11));
    let (code, _, complaint) = run(replay.env("RINGLEADER_REPLAY", SERVICE));
    assert!(code == Some(1) && complaint.contains("not a saved job"), "{complaint}");
}

/// Returns the exit code, stdout and stderr.
fn video(arguments: &[&str], input: &[u8]) -> (Option<i32>, Vec<u8>, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let mut command = command(env!("CARGO_BIN_EXE_video"), arguments);
    let output = command.stdin(file.reopen().unwrap()).output().unwrap();
    (output.status.code(), output.stdout, String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn video_filters_each_plane_of_each_frame() {
    let stream = |header: &str, len: usize, sample: &dyn Fn(usize) -> u8| {
        let frame = |n| [b"FRAME Xa=b\n".to_vec(), (n..n + len).map(sample).collect()].concat();
        [
            format!("YUV4MPEG2 {header} F25:1 XYSCSS=1\n").into_bytes(),
            (0..50).flat_map(frame).collect(),
        ]
        .concat()
    };
    for (header, len) in
        [("W5 H3", 27), ("W5 H3 C422", 33), ("W5 H3 C411", 27), ("W2 H2 C444alpha", 16)]
    {
        let (code, output, report) =
            video(&["--filter", "invert"], &stream(header, len, &|n| n as u8));
        assert_eq!((code, output), (Some(0), stream(header, len, &|n| 255 - n as u8)));
        assert_mentions(report, &["50 frames", "frames a second", "p50", "p99"]);
    }
    let dot = |samples: [u8; 12]| [b"YUV4MPEG2 W4 H3 Cmono\nFRAME\n", &samples[..]].concat();
    let input = dot([0, 0, 0, 0, 0, 90, 0, 0, 0, 0, 0, 0]);
    assert_eq!(
        video(&["--filter=blur"], &input).1,
        dot([10, 10, 10, 0, 10, 10, 10, 0, 10, 10, 10, 0])
    );
    let chained = video(&["--filter", "edges", "--filter", "invert"], &input).1;
    assert_eq!(chained, dot([75, 75, 75, 255, 75, 255, 75, 255, 75, 75, 75, 255]));
}

#[test]
fn video_names_what_is_wrong_with_a_stream_and_keeps_the_frames_before_it() {
    let good = "YUV4MPEG2 W2 H1 Cmono\nFRAME\nab";
    for (input, cause) in [
        (format!("{good}FRAME\na"), "frame 2 is truncated"),
        (format!("{good}FRA"), "frame 2 is truncated"),
        (format!("{good}junk\n"), "frame 2 does not begin"),
        (String::new(), "empty"),
        ("RIFF....".into(), "not YUV4MPEG2"),
        ("YUV4MPEG2 W2".into(), "header is truncated"),
        ("YUV4MPEG2 W2\n".into(), "no height"),
        ("YUV4MPEG2 W0 H2\n".into(), "width must be"),
        ("YUV4MPEG2 W2 H2 C420p10\n".into(), "\"420p10\" is unsupported"),
    ] {
        let (code, output, report) =
            video(&["--filter=invert", "--filter=invert"], input.as_bytes());
        assert_eq!((code, output == good.as_bytes()), (Some(1), input.starts_with(good)));
        assert_mentions(report, &[cause]);
    }
    assert_eq!(video(&["--filter", "sepia"], b"").0, Some(2));
}
