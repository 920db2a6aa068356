//! Runs jobs in the leader, for a cluster with no workers. They take the same path as ever, over a
//! link from this process to itself, so that what is debugged is what will run.

use super::spawning::Newcomer;
use super::state::Supervisor;
use crate::base::Result;
use crate::client::Worker;
use crate::protocol::membership::MembershipEvent;
use crate::worker::Executor;

impl Supervisor {
    pub fn start_local_executor(&self) -> Result<()> {
        let me = self.me.clone();
        let on_end = move || {
            if let Some(supervisor) = me.upgrade() {
                supervisor.state().has_local_executor = false;
                supervisor.changed.notify_all();
            }
        };
        self.node.claim_executor();
        Executor::start(&self.node, self.plan.init_jobs.len(), on_end)?;
        self.state().has_local_executor = true;
        let leader = Newcomer {
            worker: Worker(self.node.peer(self.node.own_connection())),
            threads: self.node.config.threads,
            role: None,
            is_foreign: false,
        };
        let state = self.prepare(&[leader], self.launch_limit().deadline)?;
        self.publish(&state, vec![MembershipEvent::LeaderWorks]);
        Ok(())
    }
}
