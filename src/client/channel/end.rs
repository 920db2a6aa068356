//! What both ends of a channel can do.

use std::sync::Arc;

use ringleader_shm::frame::Payload;

use crate::base::Result;
use crate::client::address::{Address, TimeLimit};
use crate::protocol::admission::Awaited;
use crate::protocol::message::Response;
use crate::protocol::opcode;
use crate::runtime::{OwnedChannel, Request};

pub(super) struct End {
    pub address: Address,
    /// The queue itself, in its owner.
    pub local: Option<Arc<OwnedChannel>>,
}

impl End {
    pub fn new(address: Address) -> Self {
        Self { local: address.node().owned_channel(address.label.object), address }
    }

    /// The queue, if this process is its owner, and not a fork of that.
    #[inline(always)]
    pub fn owned(&self) -> Option<&OwnedChannel> {
        self.local.as_deref().filter(|_| !self.address.node().is_inherited())
    }

    /// `handles` is how many clones this end has in this process.
    pub fn request(&self, opcode: u16, payload: &mut Payload, handles: usize) -> Result<Request> {
        self.owned().inspect(|channel| channel.read_rings(self.address.node()));
        let mut request = self.address.request(opcode, payload)?;
        // A client that comes after this has the request answered with `AGAIN`.
        request.sources = self.owned().map(OwnedChannel::clients);
        request.puts_back = opcode & !opcode::AT_ONCE == opcode::TAKE;
        if matches!(opcode, opcode::TAKE | opcode::READ | opcode::AWAIT | opcode::OFFER) {
            request.awaited =
                Awaited::Channel { end: self.address.token.clone(), is_only_handle: handles == 1 };
        }
        Ok(request)
    }

    /// Withdraws the request at the deadline. `None` if the owner does not answer that either. The
    /// outer error is that of a wait in a task.
    pub fn wait_or_withdraw(
        &self,
        request: &mut Request,
        limit: TimeLimit,
    ) -> Result<Option<Result<Response>>> {
        let node = self.address.node();
        Ok(node.wait(request, limit.deadline)?.or_else(|| {
            request.withdraw();
            node.block_on(request, limit.last)
        }))
    }

    pub fn request_and_wait(&self, opcode: u16) -> Result<u64> {
        let request = self.request(opcode, &mut Payload::default(), 0)?;
        self.address.node().wait_for(request)?.map(|response| response.value)
    }
}

/// Defines what senders and receivers share, on a type that has an `end`.
macro_rules! define_end {
    ($name:ident, $role:expr) => {
        impl<T> $name<T> {
            /// Closes the channel for all its senders. Receivers still get what it holds.
            pub fn close(&self) -> $crate::Result<()> {
                self.end().request_and_wait($crate::protocol::opcode::CLOSE).map(drop)
            }

            /// How many items it holds.
            pub fn len(&self) -> $crate::Result<usize> {
                self.end()
                    .request_and_wait($crate::protocol::opcode::LENGTH)
                    .map(|len| len as usize)
            }

            /// Whether it holds none.
            pub fn is_empty(&self) -> $crate::Result<bool> {
                self.len().map(|len| len == 0)
            }

            /// How many items it can hold.
            pub fn capacity(&self) -> usize {
                self.end().address.label.capacity
            }

            /// The process that holds them.
            pub fn owner(&self) -> $crate::Worker {
                $crate::Worker(self.end().address.owner.clone())
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                Self(self.0.clone(), std::marker::PhantomData)
            }
        }

        impl<T> $crate::client::archived::Handle for $name<T> {
            fn to_words(&self) -> $crate::Result<Vec<u64>> {
                $crate::client::archived::Words::for_token(&self.end().address.token)
            }

            fn from_words(words: $crate::client::archived::Words) -> $crate::Result<Self> {
                $crate::client::address::Address::open(words.token()?, &[$role])
                    .map(End::new)
                    .map(Self::new)
            }
        }

        $crate::client::archived::archive_handle!($name<T>);

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($name));
                fields
                    .field("owner", &self.owner().id().get())
                    .field("capacity", &self.capacity())
                    .finish()
            }
        }
    };
}
pub(super) use define_end;
