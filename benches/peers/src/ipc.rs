//! ipc-channel, with its channel for plain bytes.

use ipc_channel::ipc::{self, IpcBytesReceiver, IpcBytesSender, IpcOneShotServer, IpcSender};

use crate::helper::{self, Helper};
use crate::measure::{self, Sample, touch};

type Ends = (IpcBytesSender, IpcBytesReceiver);

/// Sends `len` bytes, of which the server reads each cache line.
pub fn bytes(len: usize) -> Sample {
    let (listener, name) = IpcOneShotServer::<Ends>::new().unwrap();
    let _server = Helper::start(&["ipc", &name]);
    let (_, (requests, replies)) = listener.accept().unwrap();
    let bytes = vec![1; len];
    measure::latency(|| {
        requests.send(&bytes).unwrap();
        replies.recv().unwrap();
    })
}

pub fn serve(name: &str) {
    let (their_requests, requests) = ipc::bytes_channel().unwrap();
    let (replies, their_replies) = ipc::bytes_channel().unwrap();
    let introduction = IpcSender::<Ends>::connect(name.to_owned()).unwrap();
    introduction.send((their_requests, their_replies)).unwrap();
    helper::ready();
    while let Ok(bytes) = requests.recv() {
        replies.send(&touch(&bytes).to_le_bytes()).unwrap();
    }
}
