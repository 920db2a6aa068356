//! The members of the cluster, and this process's connections to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::WorkerId;
use crate::connection::{Connection, Connections};
use crate::protocol::MemberInfo;
use crate::protocol::membership::Members;

pub(super) struct Directory {
    pub members: Members,
    /// For each living member, the connection that this process's calls go through, once it is needed.
    pub routes: BTreeMap<WorkerId, Arc<Connection>>,
    /// Those that have a link. A member can have two: one that each side has offered.
    pub linked: Connections,
}

impl Directory {
    pub fn new(own: MemberInfo) -> Self {
        Self { members: Members::new(own), routes: BTreeMap::new(), linked: Connections::default() }
    }

    pub fn add_linked(&mut self, connection: &Arc<Connection>) {
        self.linked = self.linked.iter().chain([connection]).cloned().collect();
    }

    pub fn remove_linked(&mut self, gone: &Arc<Connection>) {
        self.linked = self.linked.iter().filter(|it| !Arc::ptr_eq(it, gone)).cloned().collect();
    }

    /// Later calls to that member get a new connection, if they would have gone through this one.
    pub fn drop_route(&mut self, connection: &Arc<Connection>) {
        if self.routes.get(&connection.id).is_some_and(|route| Arc::ptr_eq(route, connection)) {
            self.routes.remove(&connection.id);
        }
    }
}
