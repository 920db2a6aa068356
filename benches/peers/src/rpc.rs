//! tarpc on a Unix socket, and the async loop that it shares with ringleader.

use futures::{StreamExt, stream};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{client, context, serde_transport::unix};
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

/// Makes calls with `window` of them in flight.
pub fn drive<F: Future<Output = u64>>(
    runtime: &Runtime,
    window: usize,
    call: impl Fn() -> F,
) -> Sample {
    const BATCH: u64 = 10_000;
    if window == 1 {
        return measure::latency(|| assert_eq!(runtime.block_on(call()), 3));
    }
    measure::throughput(BATCH, || {
        let sums = stream::iter(0..BATCH).map(|_| call()).buffer_unordered(window);
        assert_eq!(runtime.block_on(sums.fold(0, async |total, sum| total + sum)), 3 * BATCH);
    })
}

pub fn add(window: usize) -> Sample {
    let (path, runtime) = (unix::TempPathBuf::with_random("ringleader-peers"), runtime());
    let _server = Helper::start(&["tarpc", path.as_ref().to_str().unwrap()]);
    let client = runtime.block_on(async {
        let transport = unix::connect(&path, Bincode::default).await.unwrap();
        AdderClient::new(client::Config::default(), transport).spawn()
    });
    drive(&runtime, window, || async { client.add(context::current(), 1, 2).await.unwrap() })
}

pub fn serve(path: &str) {
    runtime().block_on(async {
        let mut listener = unix::listen(path, Bincode::default).await.unwrap();
        helper::ready();
        let channel = BaseChannel::with_defaults(listener.next().await.unwrap().unwrap());
        channel.execute(Server.serve()).for_each_concurrent(None, |response| response).await;
    });
}
