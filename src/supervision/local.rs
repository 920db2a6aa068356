//! Runs jobs in the leader, for a cluster with no workers. They take the same path as ever, over a
//! link from this process to itself, so that what is debugged is what will run.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ringleader_shm::link::{Endpoint, HalfLink, Introduction};
use ringleader_shm::sys::Socket;

use super::Supervisor;
use crate::executor::{Executor, Retirement, STACK_BYTES};
use crate::node::{Node, Overseer, Peer, cannot, shut_down};
use crate::{Error, Result, WorkerId, log};

/// A thread cannot be killed, but its end of the link can be closed, so that it takes no more jobs.
struct OwnProcess {
    executor_end: Weak<Peer>,
}

impl Overseer for OwnProcess {
    fn can_kill(&self) -> bool {
        false
    }

    fn kill(&self, why: &Error) {
        self.executor_end.upgrade().map(|peer| peer.close(why.clone()));
    }
}

impl Supervisor {
    pub fn start_local_executor(&self) -> Result<()> {
        log::warn(
            "this cluster has no workers, so its jobs run in the leader: \
             timeouts cannot be enforced there, and a crash ends the program",
        );
        let far_node = Node::new(WorkerId::LEADER, self.node.rules)?;
        let (near, far) = connect(&self.node, &far_node)?;
        let (me, init_jobs, executor_node) =
            (self.me.clone(), self.plan.init_jobs.len(), far_node.clone());
        let run = move || {
            Executor::new(far.clone(), Retirement::default()).serve(init_jobs);
            far.close(shut_down());
            executor_node.stop_service();
            if let Some(supervisor) = me.upgrade() {
                supervisor.state().local = None;
                supervisor.changed.notify_all();
            }
        };
        far_node.start_service()?;
        let thread = std::thread::Builder::new().name("rl-executor".into()).stack_size(STACK_BYTES);
        if let Err(cause) = thread.spawn(run) {
            far_node.stop_service();
            return Err(cannot("start a thread", cause));
        }
        self.state().local = Some(near.clone());
        let deadline = Instant::now().checked_add(self.plan.startup_timeout);
        self.prepare(&[near], deadline).map(|mut state| state.update_pools())
    }
}

fn connect(near: &Arc<Node>, far: &Arc<Node>) -> Result<(Arc<Peer>, Arc<Peer>)> {
    let failed = |cause| cannot("link the leader to itself", cause);
    let introduce = |endpoint: &Endpoint, half: &HalfLink| {
        let bells = endpoint.bell_file().try_clone_to_owned().map_err(failed)?;
        Result::<_>::Ok(Introduction { process: endpoint.heap().key(), inbox: half.inbox(), bells })
    };
    let (near_half, rings) = near.endpoint.offer()?;
    let far_half = far.endpoint.accept(rings.as_fd().try_clone_to_owned().map_err(failed)?)?;
    let (of_near, of_far) =
        (introduce(&near.endpoint, &near_half)?, introduce(&far.endpoint, &far_half)?);
    let (near_socket, far_socket) = Socket::pair().map_err(failed)?;
    let (near_link, far_link) =
        (near_half.join(near_socket, of_far)?, far_half.join(far_socket, of_near)?);
    let who = (WorkerId::LEADER, std::process::id());
    let peer = |node, link, executor_end| {
        Peer::new(node, who, link, Box::new(OwnProcess { executor_end }))
    };
    let far = peer(far, far_link, Weak::new());
    Ok((peer(near, near_link, Arc::downgrade(&far)), far))
}
