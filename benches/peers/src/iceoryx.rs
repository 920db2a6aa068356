//! iceoryx2's request-response and publish-subscribe, with both sides spinning.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe;
use iceoryx2::service::port_factory::request_response::PortFactory;

use crate::helper::{self, Helper};
use crate::measure::{self, Sample};

/// Tells the server to exit, so that it removes its files.
const STOP: u64 = u64::MAX;

fn new_name() -> String {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    format!("ringleader-peers/{}/{}", std::process::id(), SERIAL.fetch_add(1, Relaxed))
}

fn new_node() -> Node<ipc::Service> {
    set_log_level(LogLevel::Error);
    NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create().unwrap()
}

fn adder(
    node: &Node<ipc::Service>,
    name: &str,
    window: usize,
) -> PortFactory<ipc::Service, [u64; 2], (), u64, ()> {
    let builder =
        node.service_builder(&name.try_into().unwrap()).request_response::<[u64; 2], u64>();
    let builder = builder.max_active_requests_per_client(window).max_response_buffer_size(1);
    builder.max_clients(1).max_servers(1).open_or_create().unwrap()
}

fn measurer(node: &Node<ipc::Service>, name: &str) -> PortFactory<ipc::Service, [u8], (), u64, ()> {
    let builder = node.service_builder(&name.try_into().unwrap()).request_response::<[u8], u64>();
    builder.max_clients(1).max_servers(1).open_or_create().unwrap()
}

/// Adds two numbers, with `window` requests in flight.
pub fn add(window: usize) -> Sample {
    with_adder(window, |_, call| measure::latency(call))
}

pub fn arrivals(rate: u32) -> Sample {
    with_adder(1, |server, call| measure::arrivals(rate, server, call))
}

fn with_adder(window: usize, sample: impl FnOnce(u32, &mut dyn FnMut()) -> Sample) -> Sample {
    let (node, name) = (new_node(), new_name());
    // The server may not have dropped a request yet when its response has been read.
    let capacity = window + 1;
    let client = adder(&node, &name, capacity).client_builder().create().unwrap();
    let mut server = Helper::start(&["iceoryx", &name, &capacity.to_string()]);
    let mut pending: VecDeque<_> = (1..window).map(|_| client.send_copy([1, 2]).unwrap()).collect();
    let sample = sample(server.pid(), &mut || {
        pending.push_back(client.send_copy([1, 2]).unwrap());
        let oldest = pending.pop_front().unwrap();
        let response = std::iter::repeat_with(|| oldest.receive().unwrap()).flatten().next();
        assert_eq!(*response.unwrap(), 3);
    });
    for request in pending {
        while request.receive().unwrap().is_none() {}
    }
    let _stop = client.send_copy([STOP, 0]).unwrap();
    server.0.wait().unwrap();
    sample
}

/// Loans a request of `len` bytes, and sends it untouched.
pub fn loan(len: usize) -> Sample {
    let (node, name) = (new_node(), new_name());
    let client =
        measurer(&node, &name).client_builder().initial_max_slice_len(len).create().unwrap();
    let mut server = Helper::start(&["iceoryx", &name]);
    // SAFETY: shared memory starts as zeros, and nobody reads the bytes.
    let send =
        |len| unsafe { client.loan_slice_uninit(len).unwrap().assume_init() }.send().unwrap();
    let sample = measure::latency(|| {
        let pending = send(len);
        while pending.receive().unwrap().is_none() {}
    });
    let _stop = send(1);
    server.0.wait().unwrap();
    sample
}

pub fn serve(arguments: &[&str]) {
    let node = new_node();
    if let [name, capacity] = arguments {
        let server =
            adder(&node, name, capacity.parse().unwrap()).server_builder().create().unwrap();
        helper::ready();
        let requests = std::iter::repeat_with(|| server.receive().unwrap()).flatten();
        for request in requests.take_while(|request| request[0] != STOP) {
            request.send_copy(request[0] + request[1]).unwrap();
        }
    } else {
        let server = measurer(&node, arguments[0]).server_builder().create().unwrap();
        helper::ready();
        let requests = std::iter::repeat_with(|| server.receive().unwrap()).flatten();
        for request in requests.take_while(|request| request.len() > 1) {
            request.send_copy(request.len() as u64).unwrap();
        }
    }
}

type Topic = publish_subscribe::PortFactory<ipc::Service, [u64; 2], ()>;

/// One for requests and one for replies.
fn topics(node: &Node<ipc::Service>, name: &str) -> [Topic; 2] {
    ["there", "back"].map(|way| {
        let builder = node.service_builder(&format!("{name}/{way}").as_str().try_into().unwrap());
        let builder = builder.publish_subscribe::<[u64; 2]>().max_publishers(1).max_subscribers(1);
        builder.history_size(0).subscriber_max_buffer_size(1).open_or_create().unwrap()
    })
}

/// Adds two numbers through a topic each way, which is its fastest round trip.
pub fn add_through_topics() -> Sample {
    let (node, name) = (new_node(), new_name());
    let [there, back] = topics(&node, &name);
    let (requests, replies) =
        (there.publisher_builder().create().unwrap(), back.subscriber_builder().create().unwrap());
    let mut server = Helper::start(&["iceoryx-topics", &name]);
    let sample = measure::latency(|| {
        requests.send_copy([1, 2]).unwrap();
        let reply = std::iter::repeat_with(|| replies.receive().unwrap()).flatten().next();
        assert_eq!(reply.unwrap()[0], 3);
    });
    requests.send_copy([STOP, 0]).unwrap();
    server.0.wait().unwrap();
    sample
}

pub fn serve_topics(name: &str) {
    let node = new_node();
    let [there, back] = topics(&node, name);
    let (requests, replies) =
        (there.subscriber_builder().create().unwrap(), back.publisher_builder().create().unwrap());
    helper::ready();
    let requests = std::iter::repeat_with(|| requests.receive().unwrap()).flatten();
    for request in requests.take_while(|request| request[0] != STOP) {
        replies.send_copy([request[0] + request[1], 0]).unwrap();
    }
}
