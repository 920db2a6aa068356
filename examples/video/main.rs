//! Filters a YUV4MPEG2 stream, with a process for each filter.
//!
//! `ffmpeg -i in.mp4 -f yuv4mpegpipe - | video --filter blur --filter invert > out.y4m`
//!
//! A frame is read once into shared memory, changed there by each stage in turn, and written out.

mod filters;
mod y4m;

use std::error::Error;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use ringleader::{Cluster, Pipeline, Stage};

use crate::filters::{blur, edges, invert};
use crate::y4m::{Frame, Reader};

const USAGE: &str = "usage: video --filter invert|blur|edges [--filter ...] < in.y4m > out.y4m";

type Failure = Box<dyn Error + Send + Sync>;

fn parse_arguments() -> Result<Vec<Stage<Frame, Frame>>, String> {
    let mut arguments = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned());
    let mut stages = Vec::new();
    while let Some(argument) = arguments.next() {
        let name = match argument.strip_prefix("--filter=") {
            Some(name) => name.to_owned(),
            None if argument == "--filter" => arguments.next().ok_or("`--filter` needs a name")?,
            None => return Err(format!("unknown argument {argument:?}")),
        };
        let stage = match name.as_str() {
            "invert" => invert::stage(),
            "blur" => blur::stage(),
            "edges" => edges::stage(),
            _ => return Err(format!("unknown filter {name:?}")),
        };
        // One frame to work on and one waiting: more would only add to the latency.
        stages.push(stage.bound(2));
    }
    if stages.is_empty() { Err("there is no filter".into()) } else { Ok(stages) }
}

fn feed(
    mut input: Reader<impl io::BufRead>,
    pipeline: &Pipeline<Frame, Frame>,
) -> Result<(), Failure> {
    while let Some(frame) = input.next_frame()? {
        pipeline.send(frame).map_err(ringleader::Error::from)?;
    }
    Ok(())
}

fn run(stages: Vec<Stage<Frame, Frame>>) -> Result<(), Failure> {
    // Around the standard handles, which would copy the frames and look for lines in them.
    let input = Reader::new(BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?)))?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let cannot_write = |cause| format!("cannot write the output: {cause}");
    output.write_all(input.header()).map_err(cannot_write)?;

    let cluster = Cluster::builder().workers(0).start()?;
    let builder = stages.into_iter().fold(cluster.pipeline(), |builder, stage| builder.then(stage));
    let pipeline = Arc::new(builder.start()?);
    let source = pipeline.clone();
    let feeder = std::thread::spawn(move || {
        let fed = feed(input, &source);
        source.close();
        fed
    });
    for frame in pipeline.iter() {
        frame?.write_to(&mut output).map_err(cannot_write)?;
    }

    let status = pipeline.status();
    eprintln!(
        "{} frames, {:.0} frames a second, latency p50 {:.2?} and p99 {:.2?}",
        status.finished, status.rate, status.latency.p50, status.latency.p99
    );
    for stage in status.stages {
        eprintln!("  {}: p50 {:.2?}, p99 {:.2?}", stage.task, stage.latency.p50, stage.latency.p99);
    }
    feeder.join().map_err(|_| "the reader panicked")?
}

fn main() -> ExitCode {
    ringleader::init();
    if std::env::args_os().skip(1).any(|it| it == "--help" || it == "-h") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let (error, code) = match parse_arguments().map(run) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (error.to_string(), 1),
        Err(error) => (format!("{error}\n{USAGE}"), 2),
    };
    eprintln!("video: {error}");
    ExitCode::from(code)
}
