//! Reads and writes YUV4MPEG2: a header line, then for each frame a line and its planes.

use std::io::{self, BufRead, Read, Write};

use ringleader::{BufferMut, data};

use crate::Failure;

const MAGIC: &[u8] = b"YUV4MPEG2";
const MAX_LINE: u64 = 4096;
const MAX_SIDE: usize = 32_768;

#[data]
#[derive(Clone, Copy)]
pub struct Plane {
    pub width: usize,
    pub height: usize,
}

#[data]
pub struct Frame {
    /// The line before it, which is passed on as it came.
    line: Vec<u8>,
    /// Luma first; then chroma and alpha, where there are any.
    planes: Vec<Plane>,
    pub samples: BufferMut<u8>,
}

impl Frame {
    /// The width and the samples of each plane.
    pub fn planes_mut(&mut self) -> impl Iterator<Item = (usize, &mut [u8])> {
        let mut rest = &mut self.samples[..];
        self.planes
            .iter()
            .filter_map(move |it| Some((it.width, rest.split_off_mut(..it.width * it.height)?)))
    }

    pub fn write_to(&self, output: &mut impl Write) -> io::Result<()> {
        output.write_all(&self.line)?;
        output.write_all(&self.samples)
    }
}

pub struct Reader<R> {
    input: R,
    header: Vec<u8>,
    planes: Vec<Plane>,
    frames_read: u64,
}

fn cannot_read(cause: io::Error) -> String {
    format!("cannot read the input: {cause}")
}

/// With its newline, unless the input ends first or the line is too long.
fn read_line(input: &mut impl BufRead) -> Result<Vec<u8>, String> {
    let mut line = Vec::new();
    input.take(MAX_LINE).read_until(b'\n', &mut line).map_err(cannot_read)?;
    Ok(line)
}

fn starts_with_word(line: &[u8], word: &[u8]) -> bool {
    line.strip_prefix(word).is_some_and(|rest| matches!(rest, [] | [b' ' | b'\n', ..]))
}

fn planes_of(header: &str) -> Result<Vec<Plane>, String> {
    let field =
        |letter| header.split_ascii_whitespace().skip(1).find_map(|it| it.strip_prefix(letter));
    let side = |letter, name| {
        let text = field(letter).ok_or(format!("the header gives no {name}"))?;
        let side = text.parse().ok().filter(|side| (1..=MAX_SIDE).contains(side));
        side.ok_or(format!("the {name} must be from 1 to {MAX_SIDE}, not {text:?}"))
    };
    let (width, height): (usize, usize) = (side('W', "width")?, side('H', "height")?);
    let plane =
        |across, down| Plane { width: width.div_ceil(across), height: height.div_ceil(down) };
    let with_chroma = |across, down| vec![plane(1, 1), plane(across, down), plane(across, down)];
    Ok(match field('C').unwrap_or("420") {
        "420" | "420jpeg" | "420mpeg2" | "420paldv" => with_chroma(2, 2),
        "411" => with_chroma(4, 1),
        "422" => with_chroma(2, 1),
        "444" => with_chroma(1, 1),
        "444alpha" => vec![plane(1, 1); 4],
        "mono" => vec![plane(1, 1)],
        other => {
            return Err(format!(
                "the colour space {other:?} is unsupported: only 8-bit 420, 411, 422, 444, 444alpha \
                 and mono are; give ffmpeg `-pix_fmt yuv420p`"
            ));
        }
    })
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut input: R) -> Result<Self, Failure> {
        let header = read_line(&mut input)?;
        let problem = match header.as_slice() {
            [] => "the input is empty",
            line if !starts_with_word(line, MAGIC) => {
                "the input is not YUV4MPEG2; give ffmpeg `-f yuv4mpegpipe`"
            }
            [.., b'\n'] => {
                let planes = planes_of(&String::from_utf8_lossy(&header))?;
                return Ok(Self { input, header, planes, frames_read: 0 });
            }
            _ => "the header is truncated, or longer than 4096 bytes",
        };
        Err(problem.into())
    }

    pub fn header(&self) -> &[u8] {
        &self.header
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame>, Failure> {
        let line = read_line(&mut self.input)?;
        self.frames_read += 1;
        let refuse = |problem: &str| Err(format!("frame {} {problem}", self.frames_read).into());
        match line.as_slice() {
            [] => return Ok(None),
            [.., b'\n'] if starts_with_word(&line, b"FRAME") => {}
            _ if starts_with_word(&line, b"FRAME") || b"FRAME".starts_with(&line) => {
                return refuse("is truncated in its `FRAME` line");
            }
            _ => return refuse("does not begin with `FRAME`"),
        }
        let len = self.planes.iter().map(|plane| plane.width * plane.height).sum();
        let mut samples = BufferMut::for_overwrite(len)?;
        match self.input.read_exact(&mut samples) {
            Ok(()) => Ok(Some(Frame { line, planes: self.planes.clone(), samples })),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                refuse(&format!("is truncated: it needs {len} bytes"))
            }
            Err(cause) => Err(cannot_read(cause).into()),
        }
    }
}
