//! Machine files, as people write and save them.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ringleader::launcher::MachineFile;

use crate::common::*;

fn read(bytes: &[u8]) -> ringleader::Result<MachineFile> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("machines"), bytes).unwrap();
    MachineFile::read(folder.path().join("machines"))
}

#[test]
fn every_form_of_an_entry_is_understood() {
    watchdog();
    let text = "# the first rack\n\
        node1\n\
        \t4 * me@node2:2222\t10.0.0.2:9000 # fast\n\
        \n\
        AUTO*[fe80::1%eth0]:22 [::1]\n\
        ::1\n\
        node3 slots = 8 max_slots=16\n\
        2*NODE1\n\
        auto*node1\n\
        me@example.org@node4 Slots=Auto";
    let file: MachineFile = text.parse().unwrap();
    assert_eq!(
        file.to_string(),
        "3*node1\n4*me@node2:2222 10.0.0.2:9000\nauto*[fe80::1%eth0]:22 [::1]\n1*[::1]\n8*node3\nauto*node1\nauto*me@example.org@node4\n"
    );
    let it = &file.machines()[1];
    assert_eq!(
        (it.workers(), it.user(), it.host(), it.port()),
        (Some(4), Some("me"), "node2", Some(2222))
    );
    assert_eq!(it.bind_address(), Some(("10.0.0.2", Some(9000))));
}

#[test]
fn a_mistake_gives_the_file_the_line_and_what_was_expected() {
    watchdog();
    for (line, expected) in [
        ("0*node", "a count from 1 to 4096 or `auto`, found \"0\""),
        ("node*4", "a count"),
        ("+4*node", "a count"),
        ("4097*node", "a count"),
        ("4096*good", "at most 4096 workers"),
        ("4*", "a host name or address, found nothing"),
        ("@node", "a user name"),
        ("node:", "a port"),
        ("node:65536", "a port from 1 to 65535"),
        ("[::1", "an IPv6 address"),
        ("[node]:22", "an IPv6 address"),
        ("-oProxyCommand", "a host name"),
        ("node;other", "a host name"),
        ("node\x1b[2J", "a host name or address, found \"node\\u{1b}[2J\""),
        ("node 4", "a bind address, `slots=count`"),
        ("node one two", "a bind address"),
        ("node cpus=4", "a bind address"),
        ("node slots=", "a count"),
        ("2*node slots=2", "only one count"),
    ] {
        let text = format!("good\r\n\r\n{line}\r\n");
        fails(
            read(text.as_bytes()),
            ErrorKind::Invalid,
            &[&format!("machines:3: expected {expected}")],
        );
    }
    fails(read(b"# nothing\n"), ErrorKind::Invalid, &["machines", "names none"]);
    fails(read(&[b'\n'; 4 * MIB + 1]), ErrorKind::TooLarge, &["4 MiB"]);
    fails(
        MachineFile::read("/no/such/file"),
        ErrorKind::Invalid,
        &["/no/such/file", "cannot read"],
    );
}

/// A line as someone might type it, and as it is printed.
fn entry() -> impl Strategy<Value = (String, String)> {
    let place = || {
        ("[a-z][a-z0-9.-]{0,8}|\\[fe80::[1-9a-f]\\]", "(:[1-9][0-9]{0,3})?")
            .prop_map(|it| it.0 + &it.1)
    };
    let parts = ("|[1-9][0-9]?|(?i:auto)", "([a-z_]{1,5}@)?", place(), prop::option::of(place()));
    (parts, prop::array::uniform4("[ \t]{0,2}"), "(#[ -~é]{0,9})?", any::<bool>()).prop_map(
        |((count, user, host, bind), [a, b, c, d], comment, as_slots)| {
            let bind = bind.map_or(String::new(), |it| format!(" {it}"));
            let typed = match count.as_str() {
                "" => format!("{a}{user}{host}{b}{bind}"),
                _ if as_slots => format!("{a}{user}{host}{bind} slots{b}={c}{count}"),
                _ => format!("{a}{count}{b}*{c}{user}{host}{bind}"),
            };
            let count = if count.is_empty() { "1".into() } else { count.to_lowercase() };
            (format!("{typed}{d}{comment}"), format!("{count}*{user}{host}{bind}"))
        },
    )
}

fn saved(text: &str, encoding: usize) -> Vec<u8> {
    let marked = format!("\u{feff}{text}");
    match encoding {
        0 => text.into(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    }
}

#[test]
fn utf_16_without_a_byte_order_mark_is_not_guessed() {
    watchdog();
    for encoding in [2, 3] {
        let unmarked = &saved("# rack 1\nnode1\n", encoding)[2..];
        fails(read(unmarked), ErrorKind::Invalid, &["UTF-16 needs a byte order mark"]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn how_a_file_is_typed_and_saved_does_not_matter(
        entries in prop::collection::vec(entry(), 1..6),
        (newline, last) in ("(\n|\r\n|\r){1,2}", any::<bool>()),
        encoding in 0..4_usize,
    ) {
        watchdog();
        let (typed, printed): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let text = typed.join(&newline) + if last { &newline } else { "" };
        let file = read(&saved(&text, encoding)).unwrap();
        prop_assert_eq!(&file, &printed.join("\n").parse().unwrap());
        prop_assert_eq!(&file, &file.to_string().parse().unwrap());
        prop_assert_eq!(typed[0].parse::<MachineFile>().unwrap().to_string(), printed[0].clone() + "\n");

        let total = |file: &MachineFile| file.machines().iter().map(|it| it.workers().unwrap_or(1000)).sum::<usize>();
        prop_assert_eq!(total(&format!("{text}\n{text}").parse().unwrap()), 2 * total(&file));
    }

    #[test]
    fn anything_else_is_refused_or_holds_only_plain_names(text in "[a-c0-2*@:=\\[\\]%#;$' \n\0é-]{0,12}", encoding in 0..4_usize) {
        watchdog();
        match read(&saved(&text, encoding)) {
            Err(error) => prop_assert!(error.kind() == ErrorKind::Invalid && !error.to_string().contains('\0')),
            Ok(file) => {
                let mut names = file.machines().iter().flat_map(|it| [it.host(), it.user().unwrap_or("none")]);
                prop_assert!(names.all(|it| !it.starts_with('-') && !it.contains(['*', ';', '$', '\'', ' ', '\0'])));
            }
        }
    }
}
