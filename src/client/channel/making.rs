//! Makes a channel.

use ringleader_shm::frame::{Attachment, Payload};

use super::end::End;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::base::{Error, ErrorKind, Result};
use crate::client::address::Address;
use crate::client::worker::Worker;
use crate::codec::parameters::Travels;
use crate::protocol::{ObjectId, Role, opcode};

const MAX_CAPACITY: usize = 1 << 24;

impl Worker {
    /// A channel that this worker owns, with room for `capacity` items, at most 2²⁴. With none it
    /// is a rendezvous: a send ends when a receiver has the item.
    ///
    /// Both ends can be cloned and passed to any process of the cluster. It is fastest when only
    /// one process receives. An owner serves its channels even while it runs a task, and they are
    /// lost if it dies.
    ///
    /// ```
    /// use ringleader::{Sender, task};
    ///
    /// #[task]
    /// fn count(up_to: u32, numbers: Sender<u32>) -> ringleader::Result<()> {
    ///     (1..=up_to).try_for_each(|n| Ok(numbers.send(n)?))
    /// }
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
    ///
    /// let (sender, numbers) = cluster.leader().channel(16)?;
    /// cluster.pool().cast(count::job(100, sender))?;
    /// assert_eq!(numbers.iter().sum::<ringleader::Result<u32>>()?, 5050);
    /// # Ok(()) }
    /// ```
    pub fn channel<T: Travels>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        if capacity > MAX_CAPACITY {
            let why = format!("a channel holds at most {MAX_CAPACITY} items, not {capacity}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (node, mut payload) = (&self.0.node, Payload::default());
        let object = ObjectId(node.new_number());
        let mint = |role| Address::mint(&self.0, object, role, capacity);
        let ends = [mint(Role::Sender)?, mint(Role::Receiver)?];
        payload.attach(ends.each_ref().map(|end| Attachment::Token(end.token.clone())).into());
        node.wait_for(ends[0].request(opcode::OPEN, &mut payload)?)??;
        let [sending, receiving] = ends.map(End::new);
        Ok((Sender::new(sending), Receiver::new(receiving)))
    }
}
