//! Tells what a bridge writes to its stdout from what anything else does.
//!
//! It writes marked lines of text, which also pass launchers that hold back or label lines, and
//! then marked packets. Each is written at once and is short enough for a pipe to keep it whole.

use std::io::{self, Read, Write};

pub const MARK: &str = "@ringleader:";
/// `PIPE_BUF`.
const WHOLE: usize = 4096;
const HEAD: usize = MARK.len() + 3;

pub fn line(text: impl std::fmt::Display) -> String {
    format!("{MARK} {text}\n")
}

/// Copies `from` to its end, as packets.
pub fn pack(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 64 << 10];
    while let len @ 1.. = from.read(&mut bytes)? {
        for part in bytes[..len].chunks(WHOLE - HEAD) {
            to.write_all(
                &[MARK.as_bytes(), b"#", &(part.len() as u16).to_le_bytes(), part].concat(),
            )?;
        }
    }
    Ok(())
}

enum Piece<'a> {
    /// What it holds, and its length with its mark.
    Marked(&'a [u8], usize),
    Stray(usize),
    Unfinished,
}

fn first_piece(bytes: &[u8]) -> Piece<'_> {
    let marked = |contents, len| Piece::Marked(contents, MARK.len() + len);
    match bytes.strip_prefix(MARK.as_bytes()) {
        None if MARK.as_bytes().starts_with(bytes) => Piece::Unfinished,
        Some([] | [b'#'] | [b'#', _]) => Piece::Unfinished,
        Some(&[b'#', a, b, ref rest @ ..]) => {
            let len = u16::from_le_bytes([a, b]).into();
            rest.get(..len).map_or(Piece::Unfinished, |it| marked(it, 3 + len))
        }
        Some([b' ', rest @ ..]) => match rest.iter().take(WHOLE).position(|&byte| byte == b'\n') {
            Some(end) => marked(&rest[..=end], end + 2),
            None if rest.len() < WHOLE => Piece::Unfinished,
            None => Piece::Stray(1),
        },
        _ => Piece::Stray(1 + bytes[1..].iter().take_while(|&&byte| byte != b'@').count()),
    }
}

/// Copies the contents of lines and packets, to the end of `from`. The rest goes to `stray`.
pub fn sift(
    mut from: impl Read,
    mut to: impl Write,
    mut stray: impl FnMut(&[u8]),
) -> io::Result<()> {
    let (mut bytes, mut pending, mut kept) = (vec![0; 64 << 10], Vec::new(), Vec::new());
    while let len @ 1.. = from.read(&mut bytes)? {
        pending.extend_from_slice(&bytes[..len]);
        let mut done = 0;
        loop {
            done += match first_piece(&pending[done..]) {
                Piece::Marked(contents, len) => {
                    kept.extend_from_slice(contents);
                    len
                }
                Piece::Stray(len) => {
                    stray(&pending[done..done + len]);
                    len
                }
                Piece::Unfinished => break,
            };
        }
        pending.drain(..done);
        to.write_all(&kept)?;
        kept.clear();
    }
    stray(&pending);
    Ok(())
}
