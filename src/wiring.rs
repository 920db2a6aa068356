//! Gives a node what it needs from the modules above it.

use std::sync::Arc;

use ringleader_shm::frame::Payload;

use crate::executor::{self, Executor};
use crate::node::{Hooks, Message, Node, Object};
use crate::protocol::verb;
use crate::{Result, channel, remote, stage};

pub(crate) const HOOKS: Hooks = Hooks {
    start_executor: |node| Executor::start(node, 0, || {}),
    run_nested: executor::run_nested,
    create,
};

fn create(
    node: &Arc<Node>,
    message: Message,
    payload: &Payload,
) -> Result<Option<Arc<dyn Object>>> {
    match message.verb {
        verb::OPEN => channel::create(node, payload).map(Some),
        verb::MEASURE => Ok(Some(executor::Reporter::create(node))),
        verb::PARCEL | verb::FINISH => Ok(stage::create(node)),
        _ => remote::create(node, payload),
    }
}
