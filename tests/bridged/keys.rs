//! Keys that are kept in other ways than in a private file.

use ringleader::{Host, Key};

use crate::common::*;
use crate::stand::Stand;

#[test]
fn a_key_is_parsed_from_text_and_a_mistake_is_not_quoted() {
    let stand = Stand::new(&[]);
    let text = std::fs::read_to_string(stand.path("key")).unwrap();
    for text in [text.clone(), format!("\u{feff} {}\r\n", text.trim().to_uppercase())] {
        Host::bridge(stand.address, &text.parse().unwrap()).ping().unwrap();
    }
    for wrong in [&text[1..], &text.repeat(2), &format!("0x{}", &text[2..]), ""] {
        let error = fails(wrong.parse::<Key>(), ErrorKind::Invalid, &["64 hexadecimal digits"]);
        assert!(!format!("{error:?}").contains(&text[8..24]));
    }
}

#[test]
fn a_secret_whose_mode_cannot_change_is_refused_with_a_way_in() {
    in_container(|| {
        let folder = tempfile::tempdir().unwrap();
        let (folder, secret) = (folder.path(), folder.path().join("key"));
        shell(&format!("mount -t tmpfs none {folder:?}"));
        Key::generate().unwrap().write_new(&secret).unwrap();
        shell(&format!("chmod 440 {secret:?}; mount -o remount,ro {folder:?}"));
        let error =
            fails(Key::read(&secret), ErrorKind::Invalid, &["mode 440", "/dev/stdin", "parse"]);
        assert!(!error.to_string().contains("chmod"), "{error}");
        shell(&format!("umount {folder:?}"));
    });
}
