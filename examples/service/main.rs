//! An HTTP server that keeps a parser and SQLite in worker processes, and stays up when they do not.
//!
//! `cargo run --example service -- [PORT]` listens on loopback; without a port it picks one.
//!
//! ```text
//! curl -d '1, 2, 3' ADDRESS/parse    # a summary of the numbers
//! curl -d 'crash' ADDRESS/parse      # the parser segfaults: 500
//! curl -d 'hang' ADDRESS/parse       # it hangs: 504
//! curl ADDRESS/health                # answers at once, whatever the parser does
//!
//! curl -X PUT ADDRESS/sessions/a                       # a database of its own
//! curl -d 'create table t(n)' ADDRESS/sessions/a       # one statement; after 2 s, 504
//! curl -X DELETE ADDRESS/sessions/a
//! ```
//!
//! After a crash a standby answers the next request, and the job is in the folder `failures`. This
//! stops at the faulty line: `RINGLEADER_REPLAY=failures/FILE gdb -ex run target/debug/examples/service`

mod sessions;

use std::error::Error;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use ringleader::{Buffer, BufferMut, Cluster, ErrorKind, data, task};
use sessions::Sessions;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

const MAX_HEAD: u64 = 16 << 10;
const MAX_UPLOAD: usize = 16 << 20;
const MAX_CONNECTIONS: usize = 256;
const PARSE_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

#[data]
struct Summary {
    count: u64,
    sum: f64,
}

/// Stands for a parser in C, with the bugs that such parsers have.
#[task]
fn parse(upload: Buffer<u8>) -> Result<Summary, Box<dyn Error>> {
    let mut summary = Summary { count: 0, sum: 0.0 };
    for field in std::str::from_utf8(&upload)?.split([',', '\n']).map(str::trim) {
        match field {
            "" => continue,
            // SAFETY: none; the crash is the point.
            "crash" => unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(1) },
            "hang" => std::thread::sleep(Duration::MAX),
            _ => {
                summary.sum += field
                    .parse::<f64>()
                    .map_err(|it| format!("field {}: {it}", summary.count + 1))?
            }
        }
        summary.count += 1;
    }
    Ok(summary)
}

type Response = (&'static str, String);

fn failure(error: ringleader::Error) -> Response {
    let status = match error.kind() {
        ErrorKind::Failed => "422 Unprocessable Content",
        ErrorKind::TimedOut => "504 Gateway Timeout",
        _ => "500 Internal Server Error",
    };
    eprintln!("{error}");
    (status, error.to_string())
}

struct Server {
    cluster: Cluster,
    sessions: Sessions,
}

async fn respond(
    Server { cluster, sessions }: &Server,
    stream: &mut BufReader<TcpStream>,
) -> std::io::Result<Response> {
    let mut lines = (&mut *stream).take(MAX_HEAD).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    let (mut length, mut waits_to_send) = (None, false);
    while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
        let (name, value) = line.split_once(':').unwrap_or_default();
        waits_to_send |= name.eq_ignore_ascii_case("expect");
        if name.eq_ignore_ascii_case("content-length") {
            length = value.trim().parse::<usize>().ok();
        }
    }
    let (method, rest) = request.split_once(' ').unwrap_or_default();
    let path = rest.split(' ').next().unwrap_or_default();
    let session = path.strip_prefix("/sessions/");
    match (method, path, session) {
        ("GET", "/health", _) => {
            return Ok(("200 OK", format!("{} workers", cluster.workers().len())));
        }
        ("PUT", _, Some(name)) => return Ok(sessions.open(cluster, name).await),
        ("DELETE", _, Some(name)) => return Ok(sessions.close(name)),
        ("POST", "/parse", _) | ("POST", _, Some(_)) => {}
        _ => return Ok(("404 Not Found", "try /parse, /sessions/NAME or /health".into())),
    }
    let length = match length {
        Some(length @ ..=MAX_UPLOAD) => length,
        Some(_) => {
            return Ok(("413 Content Too Large", format!("the limit is {MAX_UPLOAD} bytes")));
        }
        None => return Ok(("411 Length Required", "send a Content-Length".into())),
    };
    if waits_to_send {
        stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
    }
    // From the socket straight into memory that the worker can read.
    let mut upload = BufferMut::for_overwrite(length).map_err(std::io::Error::other)?;
    stream.read_exact(&mut upload).await?;
    if let Some(name) = session {
        let sql = std::str::from_utf8(&upload).map_err(std::io::Error::other)?;
        return Ok(sessions.query(name, sql).await);
    }
    // Only its timeout may stop the job: a connection that ends is no reason to kill a worker.
    let job = parse::job(upload.freeze()).timeout(PARSE_TIMEOUT).finish_on_drop();
    Ok(match cluster.pool().call_async(job).await {
        Ok(Summary { count, sum }) => ("200 OK", format!("count {count}, sum {sum}")),
        Err(error) => failure(error),
    })
}

async fn serve(server: &Server, stream: TcpStream) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let (status, text) =
        respond(server, &mut stream).await.unwrap_or_else(|it| ("400 Bad Request", it.to_string()));
    let head = format!(
        "Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close",
        text.len() + 1
    );
    stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}\n").as_bytes()).await
}

#[ringleader::main]
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let port = std::env::args_os().nth(1).unwrap_or("0".into());
    let port: u16 =
        port.to_string_lossy().parse().map_err(|_| "the port must be from 0 to 65535")?;
    let cluster = Cluster::builder().workers(2).standby(1).save_failed_jobs("failures").start()?;
    let server = Arc::new(Server { cluster, sessions: Sessions::default() });
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let seat = seats.clone().acquire_owned().await?;
        let (server, (stream, _)) = (server.clone(), listener.accept().await?);
        tokio::spawn(async move {
            // A client that is slow, or gone, concerns nobody else.
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, serve(&server, stream)).await;
            drop(seat);
        });
    }
}
