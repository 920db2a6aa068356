//! Other hosts, from both sides: the leader that connects to bridges, and the bridges that stand.

mod bridge;
mod host;
mod key;
mod launched;
pub mod launchers;
pub(crate) mod launching;
mod network;
mod remote_host;
mod semaphore;
mod shared;
mod terminal;

pub(crate) use bridge::stand_if_asked;
pub use bridge::{Bridge, BridgeBuilder};
pub(crate) use host::Count;
pub use host::{Host, HostInfo};
pub use key::Key;
pub(crate) use network::{Deployment, Network};
pub(crate) use shared::serve_clients;

/// The port of an address that has none.
const DEFAULT_PORT: u16 = 7464;

/// Gives an address the port, or the host, that it lacks.
fn complete(address: &str) -> String {
    let address = address.trim();
    if let Ok(port) = address.strip_prefix(':').unwrap_or(address).parse::<u16>() {
        format!("127.0.0.1:{port}")
    } else if address.parse::<std::net::Ipv6Addr>().is_ok() {
        format!("[{address}]:{DEFAULT_PORT}")
    } else if !address.contains(':') || address.ends_with(']') {
        format!("{address}:{DEFAULT_PORT}")
    } else {
        address.into()
    }
}
