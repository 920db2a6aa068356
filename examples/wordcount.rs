//! Counts the words in files and folders, and prints the twenty most frequent.
//!
//! `cargo run --release --example wordcount -- [--connect ADDRESS --key-file FILE] [--slurm] [PATH...]`
//!
//! Each file is read once, into shared buffers. The workers count slices of those buffers, and the
//! leader merges their tables. A word is a run of bytes between ASCII white space.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ringleader::launcher::Slurm;
use ringleader::{Buffer, BufferMut, Cluster, Host, Key, Pool, task};

const USAGE: &str = "usage: wordcount [--connect ADDRESS... --key-file FILE] [--slurm] [PATH...]";
const TOP: usize = 20;
/// How much is read at a time, and how much of that one job counts.
const BLOCK: usize = 16 << 20;
const SLICE: usize = 2 << 20;

type Table = HashMap<Vec<u8>, u64>;

/// What C's `isspace` accepts. Rust's `is_ascii_whitespace` leaves out the vertical tab.
fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[task]
fn count(text: Buffer<u8>) -> (usize, Vec<(Vec<u8>, u64)>) {
    let mut table = HashMap::<&[u8], u64>::new();
    for word in text.split(is_space).filter(|word| !word.is_empty()) {
        *table.entry(word).or_default() += 1;
    }
    (text.len(), table.into_iter().map(|(word, count)| (word.to_vec(), count)).collect())
}

#[task]
fn ping(number: u64) -> u64 {
    number
}

/// Cuts a file into slices of shared memory that end between words.
struct Slices {
    /// `None` after its end.
    file: Option<File>,
    /// How much the file claims to have left. Pipes and `/proc` files claim nothing.
    expected: usize,
    unsliced: Buffer<u8>,
}

impl Slices {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let unsliced = Buffer::from_slice(&[]).map_err(io::Error::other)?;
        Ok(Self { expected: file.metadata()?.len() as usize, file: Some(file), unsliced })
    }

    /// Starts a new block with the word that the last one ended in.
    fn read_block(&mut self, mut file: File) -> io::Result<()> {
        let mut len = self.unsliced.len();
        let more = if self.expected == 0 { SLICE } else { BLOCK.min(self.expected + 1) }.max(len);
        let mut block = BufferMut::for_overwrite(len + more).map_err(io::Error::other)?;
        block[..len].copy_from_slice(&self.unsliced);
        while len < block.len() {
            match file.read(&mut block[len..]) {
                Ok(0) => break,
                Ok(read) => len += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.expected = self.expected.saturating_sub(more);
        self.file = (len == block.len()).then_some(file);
        self.unsliced = block.freeze().slice(..len);
        Ok(())
    }
}

impl Iterator for Slices {
    type Item = io::Result<Buffer<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let end = loop {
            let text = &self.unsliced[..];
            let later = text.iter().skip(SLICE).position(is_space).map(|at| SLICE + at);
            if let Some(at) =
                later.or_else(|| text.iter().rposition(is_space).filter(|_| self.file.is_some()))
            {
                break at + 1;
            }
            let Some(file) = self.file.take() else { break text.len() };
            if let Err(error) = self.read_block(file) {
                self.unsliced = self.unsliced.slice(..0);
                return Some(Err(error));
            }
        };
        let slice = self.unsliced.slice(..end);
        self.unsliced = self.unsliced.slice(end..);
        (end > 0).then_some(Ok(slice))
    }
}

/// The files under `roots`, with their sizes. In folders, ignore files are honoured, and hidden
/// files, links and special files are left out.
fn find_files(roots: &[PathBuf], complain: &mut impl FnMut(String)) -> Vec<(PathBuf, u64)> {
    let mut files = Vec::new();
    for root in roots {
        match root.metadata() {
            Err(error) => complain(format!("{root:?}: {error}")),
            Ok(metadata) if !metadata.is_dir() => files.push((root.clone(), metadata.len())),
            // The dot keeps a folder named `-` from being taken for stdin.
            Ok(_) => {
                for entry in ignore::WalkBuilder::new(root.join(".")).require_git(false).build() {
                    match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
                        Ok((metadata, path)) if metadata.is_file() => {
                            files.push((path, metadata.len()))
                        }
                        Ok(_) => {}
                        Err(error) => complain(error.to_string().escape_debug().to_string()),
                    }
                }
            }
        }
    }
    files
}

fn count_files(
    pool: &Pool,
    files: &[(PathBuf, u64)],
    bar: &ProgressBar,
    complain: &mut impl FnMut(String),
) -> ringleader::Result<Table> {
    let slices = files.iter().flat_map(|(path, _)| {
        let (slices, error) =
            Slices::open(path).map_or_else(|it| (None, Some(Err(it))), |it| (Some(it), None));
        slices.into_iter().flatten().chain(error).map(move |slice| (path, slice))
    });
    let readable = slices
        .filter_map(|(path, slice)| slice.map_err(|it| complain(format!("{path:?}: {it}"))).ok());
    let mut table = Table::new();
    for (_, result) in pool.map_unordered(readable.map(count::job)) {
        let (bytes, counts) = result?;
        counts.into_iter().for_each(|(word, count)| *table.entry(word).or_default() += count);
        bar.inc(bytes as u64);
    }
    Ok(table)
}

fn print_top(table: Table) -> io::Result<()> {
    let mut ranking: Vec<_> =
        table.into_iter().map(|(word, count)| (std::cmp::Reverse(count), word)).collect();
    if ranking.len() > TOP {
        ranking.select_nth_unstable(TOP);
        ranking.truncate(TOP);
    }
    ranking.sort_unstable();
    let mut stdout = io::stdout().lock();
    ranking.iter().try_for_each(|(count, word)| {
        stdout.write_all(&[format!("{} ", count.0).as_bytes(), word, b"\n"].concat())
    })
}

/// The median of many small calls, one at a time.
fn round_trip(cluster: &Cluster) -> ringleader::Result<Duration> {
    let worker = &cluster.workers()[0];
    let began = Instant::now();
    let mut times = Vec::new();
    while times.len() < 20_000 && (times.is_empty() || began.elapsed() < Duration::from_millis(200))
    {
        let start = Instant::now();
        worker.call(ping::job(1))?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

#[derive(Default)]
struct Options {
    bridges: Vec<OsString>,
    key_file: Option<OsString>,
    roots: Vec<PathBuf>,
    wants_help: bool,
    uses_slurm: bool,
}

/// `None` if they make no sense.
fn options() -> Option<Options> {
    let (mut options, mut arguments) = (Options::default(), std::env::args_os().skip(1));
    while let Some(argument) = arguments.next() {
        match argument.to_str() {
            Some("--help") => options.wants_help = true,
            Some("--slurm") => options.uses_slurm = true,
            Some("--connect") => options.bridges.push(arguments.next()?),
            Some("--key-file") => options.key_file = Some(arguments.next()?),
            Some("--") => options.roots.extend(arguments.by_ref().map(PathBuf::from)),
            _ => options.roots.push(argument.into()),
        }
    }
    Some(options).filter(|it| it.bridges.is_empty() == it.key_file.is_none())
}

#[ringleader::main]
fn main() -> ringleader::Result<ExitCode> {
    let Some(Options { bridges, key_file, mut roots, wants_help, uses_slurm }) = options() else {
        eprintln!("{USAGE}");
        return Ok(ExitCode::from(2));
    };
    if wants_help {
        println!("{USAGE}\nPrints the {TOP} most frequent words, as COUNT WORD.");
        return Ok(ExitCode::SUCCESS);
    }
    roots.extend(roots.is_empty().then(|| ".".into()));
    let mut builder = Cluster::builder();
    if uses_slurm {
        builder = builder.connect_all(Slurm::new().hosts()?);
    }
    if let Some(key) = key_file.map(Key::read).transpose()? {
        for address in bridges {
            builder = builder.connect(Host::bridge(address.display(), &key));
        }
    }

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
    let mut code = ExitCode::SUCCESS;
    let mut complain = |message| {
        bar.suspend(|| eprintln!("wordcount: {message}"));
        code = ExitCode::FAILURE;
    };
    let files = find_files(&roots, &mut complain);
    bar.set_length(files.iter().map(|file| file.1).sum());

    let cluster = builder.start()?;
    let began = Instant::now();
    let table = count_files(&cluster.pool(), &files, &bar, &mut complain)?;
    let (elapsed, bytes) = (began.elapsed(), bar.position());
    bar.finish_and_clear();
    match print_top(table) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain(format!("stdout: {error}"))
        }
        _ => {}
    }

    let rate = HumanBytes((bytes as f64 / elapsed.as_secs_f64()) as u64);
    let (files, workers) = (files.len(), cluster.workers().len());
    eprintln!(
        "{} in {files} files on {workers} workers: {elapsed:.1?}, {rate}/s",
        HumanBytes(bytes)
    );
    eprintln!("round trip of one call: {:?} (median)", round_trip(&cluster)?);
    Ok(code)
}
