//! tarpc on a Unix socket or on TCP, and the async loop that it shares with ringleader.

use futures::{StreamExt, stream};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{client, context, serde_transport::unix};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

use crate::helper::{self, Helper};
use crate::measure::{self, Sample};

#[tarpc::service]
trait Adder {
    async fn add(a: u64, b: u64) -> u64;
}

#[derive(Clone)]
struct Server;

impl Adder for Server {
    async fn add(self, _: context::Context, a: u64, b: u64) -> u64 {
        a + b
    }
}

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// How async calls are made.
#[derive(Clone, Copy)]
pub enum Load {
    OneAtATime,
    /// This many tokio tasks, each making one call at a time.
    Tasks(u64),
    /// This many futures in one `buffer_unordered`, outside any task.
    Futures(usize),
}

pub fn drive<C: Clone + Send + 'static>(
    runtime: &Runtime,
    load: Load,
    client: &C,
    call: impl AsyncFn(&C) -> u64 + Copy + 'static,
) -> Sample {
    const BATCH: u64 = 256 * 40;
    match load {
        Load::OneAtATime => measure::latency(|| assert_eq!(runtime.block_on(call(client)), 3)),
        Load::Tasks(tasks) => measure::throughput(BATCH, || {
            let set = tokio::task::LocalSet::new();
            let calls = |client: C| async move {
                stream::iter(0..BATCH / tasks)
                    .fold(0, async |total, _| total + call(&client).await)
                    .await
            };
            let handles: Vec<_> =
                (0..tasks).map(|_| set.spawn_local(calls(client.clone()))).collect();
            let totals = stream::iter(handles).fold(0, async |total, it| total + it.await.unwrap());
            assert_eq!(set.block_on(runtime, totals), 3 * BATCH);
        }),
        Load::Futures(window) => measure::throughput(BATCH, || {
            let sums = stream::iter(0..BATCH).map(|_| call(client)).buffer_unordered(window);
            assert_eq!(runtime.block_on(sums.fold(0, async |total, sum| total + sum)), 3 * BATCH);
        }),
    }
}

pub fn add(load: Load) -> Sample {
    let (path, runtime) = (unix::TempPathBuf::with_random("ringleader-peers"), runtime());
    let _server = Helper::start(&["tarpc", path.as_ref().to_str().unwrap()]);
    let client = runtime.block_on(async {
        let transport = unix::connect(&path, Bincode::default).await.unwrap();
        AdderClient::new(client::Config::default(), transport).spawn()
    });
    drive(&runtime, load, &client, call_add)
}

async fn call_add(client: &AdderClient) -> u64 {
    client.add(context::current(), 1, 2).await.unwrap()
}

fn framed<In: for<'a> tarpc::serde::Deserialize<'a>, Out: tarpc::serde::Serialize>(
    stream: TcpStream,
) -> tarpc::serde_transport::Transport<TcpStream, In, Out, Bincode<In, Out>> {
    stream.set_nodelay(true).unwrap();
    (stream, Bincode::default()).into()
}

pub fn add_over_tcp(load: Load) -> Sample {
    let (server, runtime) = (Helper::start(&["tarpc-tcp"]), runtime());
    let client = runtime.block_on(async {
        let transport = framed(TcpStream::connect(server.address()).await.unwrap());
        AdderClient::new(client::Config::default(), transport).spawn()
    });
    drive(&runtime, load, &client, call_add)
}

pub fn serve_tcp() {
    let stream = helper::accept();
    stream.set_nonblocking(true).unwrap();
    runtime().block_on(async {
        let channel = BaseChannel::with_defaults(framed(TcpStream::from_std(stream).unwrap()));
        channel.execute(Server.serve()).for_each_concurrent(None, |response| response).await;
    });
}

pub fn serve(path: &str) {
    runtime().block_on(async {
        let mut listener = unix::listen(path, Bincode::default).await.unwrap();
        helper::ready();
        let channel = BaseChannel::with_defaults(listener.next().await.unwrap().unwrap());
        channel.execute(Server.serve()).for_each_concurrent(None, |response| response).await;
    });
}
