//! A leader that does what its first argument says, for tests that watch it from outside.

#![forbid(unsafe_code)]

use std::io::Write;
use std::process::Command;

use ringleader::{Cluster, ClusterBuilder, Host, Key, Result, data, task};

#[data]
struct Point {
    x: f32,
    y: f32,
}

#[task(name = "first_x")]
fn first_x(points: Vec<Point>) -> f32 {
    points[0].x
}

#[task(name = "whose")]
fn whose() -> std::io::Result<String> {
    Ok("the leader's build".into())
}

#[task]
fn only_here() {}

#[task]
fn start_sleep() -> std::io::Result<u32> {
    Ok(Command::new("sleep").arg("1000").spawn()?.id())
}

#[task]
fn stay_busy() {
    loop {
        std::hint::spin_loop();
    }
}

#[task]
fn speak() -> std::result::Result<(), &'static str> {
    println!("to stdout");
    eprint!("to stderr, unfinished");
    Err("nobody is listening")
}

#[task]
fn say(text: &str) -> std::io::Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Exits with 7 straight after a task has printed `lines` lines and a half.
fn print_and_exit(builder: ClusterBuilder, lines: &str) -> Result<()> {
    let cluster = builder.start()?;
    cluster.pool().call(say::job("line\n".repeat(lines.parse().unwrap()) + "half"))?;
    std::process::exit(7)
}

fn wait_for_line() {
    let _ = std::io::stdin().read_line(&mut String::new());
}

fn one_worker() -> ClusterBuilder {
    Cluster::builder().workers(1)
}

/// Prints the pids of three workers, of their children and of a worker that never greets.
fn linger() -> Result<()> {
    let cluster = Cluster::builder().workers(3).start()?;
    cluster.workers().iter().for_each(|worker| println!("{}", worker.pid()));
    for child in cluster.pool().broadcast(start_sleep::job()) {
        println!("{}", child?);
    }
    cluster.workers()[1].cast(stay_busy::job())?;
    let starting = one_worker().program("sh").args(["-c", "exec sleep 1000"]);
    starting.start().map(drop)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments == ["without-init"] {
        return one_worker().start().map(drop);
    }
    ringleader::init();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["linger"] => linger()?,
        ["speak"] => one_worker().start()?.pool().cast(speak::job())?,
        ["silenced"] => drop(one_worker().silence_output().start()?.pool().call(speak::job())),
        ["exit", lines] => print_and_exit(one_worker(), lines)?,
        ["exit", lines, address, key_file] => {
            let host = Host::bridge(address, &Key::read(key_file)?).workers(1);
            print_and_exit(Cluster::builder().connect(host), lines)?;
        }
        ["exit-with-stuck-callback"] => {
            print_and_exit(one_worker().on_output(|_| stay_busy()), "1")?;
        }
        ["exit-in-callback"] => {
            let cluster = one_worker().on_output(|_| std::process::exit(7)).start()?;
            cluster.pool().call(say::job("line\n"))?;
            cluster.flush_output();
        }
        ["take-turns", ref turns @ ..] => {
            let cluster = Cluster::builder().workers(2).start()?;
            for (worker, text) in turns.iter().filter_map(|it| it.split_once(':')) {
                cluster.worker(worker.parse::<u64>().unwrap())?.call(say::job(text))?;
                cluster.flush_output();
            }
        }
        ["never-greeted"] => {
            drop(one_worker().program("sh").args(["-c", "exec sleep 1000"]).start()?)
        }
        ["local"] => drop(Cluster::builder().workers(0).start()?.pool().call(whose::job())),
        ["same-build", program] => drop(one_worker().program(program).start()?),
        ["other-build", program] => {
            let cluster = one_worker().program(program).allow_other_builds().start()?;
            println!("{}", cluster.pool().call(only_here::job()).unwrap_err());
            println!("{}", cluster.pool().call(whose::job())?);
            println!("{:?}", cluster.pool().call(ringleader::job(1, |n: u8| n)).unwrap_err());
        }
        ["connect", address, key_file, how] => {
            let builder =
                Cluster::builder().connect(Host::bridge(address, &Key::read(key_file)?).workers(1));
            let cluster = if how == "other-build" { builder.allow_other_builds() } else { builder }
                .start()?;
            println!("{}", cluster.pool().call(whose::job())?);
            if how == "linger" {
                println!(
                    "{}\n{}",
                    cluster.workers()[0].pid(),
                    cluster.pool().call(start_sleep::job())?
                );
                cluster.pool().call(stay_busy::job())?;
            }
        }
        ["defaults"] => {
            let cluster = Cluster::builder().start()?;
            let hosts = cluster
                .workers()
                .iter()
                .map(|it| cluster.host_of(it))
                .collect::<Result<Vec<_>>>()?;
            cluster.pool().broadcast(start_sleep::job());
            println!("{}", hosts.join(" "));
            wait_for_line();
        }
        ["upgrade"] => {
            let cluster = one_worker().start()?;
            println!("{}", cluster.workers()[0].pid());
            wait_for_line();
            println!("{}", cluster.pool().call(whose::job())?);
        }
        _ => panic!("unknown arguments"),
    }
    Ok(())
}
