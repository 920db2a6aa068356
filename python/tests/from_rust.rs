//! Python functions as the stages and the jobs of a Rust program.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use ringleader::{
    Buffer, BufferMut, Cluster, ClusterBuilder, ErrorKind, Result, Serde, Stage, python, task,
};
use serde::{Deserialize, Serialize};

type Samples = BufferMut<f32>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Request {
    label: String,
    gain: f32,
}

fn builder() -> ClusterBuilder {
    let builder = Cluster::builder().workers(1).env("RINGLEADER_PYTHON", crate::python());
    builder.current_dir(format!("{}/tests", crate::PACKAGE)).silence_output()
}

fn samples(values: &[f32]) -> Samples {
    BufferMut::from_slice(values).unwrap()
}

#[task]
fn add_one(mut samples: BufferMut<f32>) -> BufferMut<f32> {
    samples.iter_mut().for_each(|it| *it += 1.0);
    samples
}

#[task]
fn only_rust_has_this() {}

#[test]
fn a_stage_works_in_place_between_rust_stages_and_its_crash_costs_one_item() -> Result<()> {
    let cluster = builder().init(only_rust_has_this::job()).start()?;
    assert!(cluster.broadcast_and_replay(only_rust_has_this::job())[0].is_ok());
    let denoise = Stage::<Samples, Samples>::python("model.py:denoise").workers(2);
    let pipeline =
        cluster.pipeline().then(add_one::stage()).then(denoise).then(add_one::stage()).start()?;
    for first in [1.0, -5.0, 2.0, -5.0, -5.0, 3.0] {
        let item = samples(&[first; 4096]);
        let address = item.as_ptr();
        pipeline.send(item)?;
        match pipeline.recv().unwrap() {
            Ok(item) => {
                assert!(first > 0.0 && item.iter().all(|&it| it == 2.0 * first + 3.0));
                assert_eq!(item.as_ptr(), address);
            }
            Err(error) => {
                assert!(first < 0.0, "{error}");
                assert_eq!(error.exit_status().and_then(|it| it.signal()), Some(11));
                assert!(error.stderr().unwrap().contains("in denoise"), "{error}");
            }
        }
    }
    pipeline.finish()
}

#[test]
fn one_function_can_be_two_stages() -> Result<()> {
    let cluster = builder().start()?;
    let denoise = || Stage::<Samples, Samples>::python("model.py:denoise");
    let pipeline = cluster.pipeline().then(denoise()).then(denoise()).start()?;
    pipeline.send(samples(&[1.5]))?;
    assert_eq!(*pipeline.recv().unwrap()?, [6.0]);
    assert!(pipeline.status().stages.iter().map(|it| &it.name).eq(["denoise"; 2]));
    pipeline.finish()
}

#[test]
fn an_exception_or_a_timeout_in_a_stage_takes_the_place_of_its_item() -> Result<()> {
    let cluster = builder().start()?;
    let check = Stage::<Serde<u8>, Serde<u8>>::python("model:check");
    let pipeline = cluster.pipeline().then(check.timeout(Duration::from_secs(1))).start()?;
    (0..3).try_for_each(|number| pipeline.send(Serde::new(number)))?;
    let text = pipeline.recv().unwrap().unwrap_err().to_string();
    assert!(
        text.contains("in check") && text.ends_with("ValueError: zero is not allowed"),
        "{text}"
    );
    assert_eq!(pipeline.recv().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(*pipeline.recv().unwrap()?, 2);
    Ok(())
}

#[test]
fn a_stage_that_cannot_be_loaded_does_not_start() -> Result<()> {
    let cluster = builder().start()?;
    for (function, cause) in [
        ("model.py:absent", "has no attribute 'absent'"),
        ("absent.py:f", "absent.py"),
        ("model.py", "is neither"),
        ("model.py:kept", "is not callable"),
    ] {
        let stage = Stage::<Samples, Samples>::python(function);
        let error = cluster.pipeline().then(stage).start().unwrap_err();
        assert!(error.kind() == ErrorKind::Launch && error.to_string().contains(cause), "{error}");
    }
    let error = builder().env("RINGLEADER_PYTHON", "false").python().start().unwrap_err();
    assert!(error.to_string().contains("the fork server ended (exit status: 1)"), "{error}");
    for python in ["false", "no-such-python"] {
        let cluster = builder().env("RINGLEADER_PYTHON", python).start()?;
        let stage = Stage::<Samples, Samples>::python("model.py:middle");
        let error = cluster.pipeline().then(stage).start().unwrap_err().to_string();
        assert!(error.contains(&format!("{python:?} (RINGLEADER_PYTHON chooses")), "{error}");
    }
    Ok(())
}

#[test]
fn jobs_pass_buffers_and_serde_values() -> Result<()> {
    let cluster = builder().python().start()?;
    let (pool, numbers) = (cluster.pool(), Buffer::from_slice(&[1.0_f32, 2.0, 3.0, 4.0])?);

    let middle: Buffer<f32> = pool.call(python::job("model.py:middle", numbers.clone()))?;
    assert_eq!((middle.as_ptr(), middle.len()), (numbers[1..].as_ptr(), 2));

    let request = Serde::new(Request { label: "näme".into(), gain: 0.5 });
    let (scaled, answer): (BufferMut<f64>, Serde<Request>) =
        pool.call(python::job("model.py:describe", (numbers.clone(), request)))?;
    assert_eq!(*scaled, [0.5, 1.0, 1.5, 2.0]);
    assert_eq!(*answer, Request { label: "näme".into(), gain: 4.0 });

    pool.call(python::job::<(), ()>("model.py:nothing", ()))?;
    let error = pool.call(python::job::<(), Samples>("model.py:nothing", ())).unwrap_err();
    assert!(error.to_string().contains("must return an array of float32, not NoneType"), "{error}");
    let error = pool.call(python::job::<_, Buffer<u8>>("model.py:middle", numbers)).unwrap_err();
    assert!(error.to_string().contains("Cannot cast"), "{error}");

    let crash = python::job::<_, Samples>("model.py:denoise", samples(&[-1.0]));
    assert_eq!(pool.call(crash).unwrap_err().kind(), ErrorKind::WorkerDied);
    let doubled: Buffer<f32> = pool.call(python::job("model.py:denoise", samples(&[1.0])))?;
    assert_eq!(*doubled, [2.0]);
    Ok(())
}

#[test]
fn a_buffer_that_python_keeps_is_not_the_one_that_goes_on() -> Result<()> {
    let cluster = builder().python().start()?;
    let call = || cluster.pool().call(python::job("model.py:keep_and_spoil", samples(&[7.0])));
    let (first, second): (Samples, Samples) = (call()?, call()?);
    assert_eq!([first[0], second[0]], [7.0, 7.0]);
    Ok(())
}

#[test]
fn a_rust_worker_refuses_a_python_job() -> Result<()> {
    let cluster = builder().start()?;
    let error = cluster.pool().call(python::job::<(), ()>("model.py:nothing", ())).unwrap_err();
    assert!(error.to_string().contains("ClusterBuilder::python"), "{error}");
    Ok(())
}
