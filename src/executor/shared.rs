//! The executor of a shared worker. One thread, and so one state, serves all its clients in turn.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::sys::Flag;
use ringleader_shm::wait::{Vigil, WaitPolicy};

use super::{context, panics, run};
use crate::heap;
use crate::node::{Callers, Node, Peer, Work};

/// A cluster that this process is a worker of.
pub(crate) struct Client {
    pub node: Arc<Node>,
    /// How many of the next jobs are init jobs.
    pub init_jobs: usize,
    pub stay: Arc<Stay>,
}

/// How far the executor is with a client.
pub(crate) struct Stay {
    /// Raised when it is done with it.
    pub is_served: Flag,
    pub is_running: AtomicBool,
}

/// How often a client that has no room for an answer is looked at. It gets no turn meanwhile.
const FULL_PAUSE: Duration = Duration::from_millis(5);

/// For each task, the arguments with which it last succeeded as an init job.
type Preparations = HashMap<u64, Vec<u8>>;

/// Whoever sends a client must unpark this thread.
pub(crate) fn serve(arrivals: &mpsc::Receiver<Client>) -> ! {
    panics::install_hook();
    ringleader_shm::wait::allow_moves();
    let (mut clients, mut job, mut done) = (Vec::new(), Frame::default(), Preparations::new());
    let (mut vigil, mut marks) = (Vigil::new(WaitPolicy::Adaptive), None);
    loop {
        for client in arrivals.try_iter() {
            client.node.share_executor();
            clients.push((client, Callers::default(), false));
            marks = None;
        }
        let mut has_worked = false;
        clients.retain_mut(|(client, callers, is_answering)| {
            *is_answering = *is_answering && !callers.latest().end_if_sent(0);
            if *is_answering {
                return true;
            }
            let work = client.node.poll_work(callers, &mut job);
            if work.is_some() {
                (has_worked, marks) = (true, None);
                vigil.finish();
            }
            match work {
                Some(Work::Job) => {
                    client.run(callers.latest(), &mut job, &mut done);
                    *is_answering = !callers.latest().end_if_sent(0);
                }
                Some(Work::Stop) => client.stay.is_served.raise(),
                None => {}
            }
            work != Some(Work::Stop)
        });
        if marks.is_some() {
            match clients.iter().any(|it| it.2) {
                true => std::thread::park_timeout(FULL_PAUSE),
                false => std::thread::park(),
            }
            marks = None;
        } else if !has_worked && !vigil.stay_awake(false) {
            marks = Some(clients.iter().map(|it| it.0.node.watch_for_jobs()).collect::<Vec<_>>());
        }
    }
}

impl Client {
    fn run(&mut self, peer: &Arc<Peer>, job: &mut Frame, done: &mut Preparations) {
        let (task, mut reply, is_init) = (job.header.task, Payload::default(), self.init_jobs > 0);
        self.init_jobs -= usize::from(is_init);
        let arguments =
            (is_init && job.payload.attachments().is_empty()).then(|| job.payload.body().to_vec());
        if arguments.is_some() && done.get(&task) == arguments.as_ref() {
            return peer.post_answer(job, Ok(&mut reply));
        }
        self.node.catch_up();
        heap::switch_to(Some(self.node.endpoint.heap().clone()));
        context::serve(Some(peer.clone()));
        self.stay.is_running.store(true, Relaxed);
        let outcome = run::run(peer, 0, job, &mut reply, &mut None);
        self.stay.is_running.store(false, Relaxed);
        if is_init {
            done.remove(&task);
            done.extend(arguments.filter(|_| outcome.is_ok()).map(|it| (task, it)));
        }
        peer.post_answer(job, outcome);
        context::serve(None);
        heap::switch_to(None);
    }
}
