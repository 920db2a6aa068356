//! Runs jobs in the leader, for a cluster with no workers. They take the same path as ever, over a
//! link from this process to itself, so that what is debugged is what will run.

use super::Supervisor;
use super::recruiting::Newcomer;
use crate::Result;
use crate::executor::Executor;
use crate::node::News;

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
        let leader =
            Newcomer { peer: self.node.own_peer(), threads: self.node.rules.threads, role: None };
        let state = self.prepare(&[leader], self.patience().deadline)?;
        self.publish(&state, vec![News::LeaderWorks]);
        Ok(())
    }
}
