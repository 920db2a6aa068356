//! The executor of a shared worker. One thread, and so one state, serves all its clients in turn.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, mpsc};

use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::sys::Flag;
use ringleader_shm::wait::{SpinWait, WaitPolicy};

use crate::base::heap;
use crate::connection::Connection;
use crate::executor::install_panic_hook;
use crate::runtime::{JobSource, Node, Work, run_job, serve_caller};

/// A cluster that this process is a worker of.
pub(crate) struct Client {
    pub node: Arc<Node>,
    /// How many of the next jobs are init jobs.
    pub init_jobs: usize,
    pub progress: Arc<Progress>,
}

/// How far the executor is with a client.
pub(crate) struct Progress {
    /// Raised when it is done with it.
    pub is_served: Flag,
    pub is_running: AtomicBool,
}

/// For each task, the arguments with which it last succeeded as an init job.
type Preparations = HashMap<u64, Vec<u8>>;

/// Whoever sends a client must unpark this thread.
pub(crate) fn serve(arrivals: &mpsc::Receiver<Client>) -> ! {
    install_panic_hook();
    ringleader_shm::wait::allow_moves();
    let (mut clients, mut job, mut done) = (Vec::new(), Frame::default(), Preparations::new());
    let (mut spin, mut marks) = (SpinWait::new(WaitPolicy::Adaptive), None);
    loop {
        for client in arrivals.try_iter() {
            client.node.local.shared_executor.get_or_init(std::thread::current);
            // SeqCst: [shared executor]. Either it is unparked for a change, or it sees that change.
            fence(SeqCst);
            clients.push((client, JobSource::default()));
            marks = None;
        }
        let mut has_worked = false;
        clients.retain_mut(|(client, source)| {
            let work = client.node.poll_work(source, &mut job);
            if work.is_some() {
                (has_worked, marks) = (true, None);
                spin.finish();
            }
            match work {
                Some(Work::Job) => client.run(source.latest(), &mut job, &mut done),
                Some(Work::Futures) => client.serve(Node::resume_futures),
                Some(Work::Stop) => {
                    client.serve(Node::drop_actors);
                    client.progress.is_served.raise();
                }
                None => {}
            }
            work != Some(Work::Stop)
        });
        if marks.is_some() {
            std::thread::park();
            marks = None;
        } else if !has_worked && !spin.stay_awake(false) {
            marks = Some(clients.iter().map(|it| it.0.node.watch_for_jobs()).collect::<Vec<_>>());
        }
    }
}

impl Client {
    fn run(&mut self, caller: &Arc<Connection>, job: &mut Frame, done: &mut Preparations) {
        let (task, mut reply, is_init) = (job.header.task, Payload::default(), self.init_jobs > 0);
        self.init_jobs -= usize::from(is_init);
        let arguments =
            (is_init && job.payload.attachments().is_empty()).then(|| job.payload.body().to_vec());
        if arguments.is_some() && done.get(&task) == arguments.as_ref() {
            job.payload.clear();
            return caller.answer_now(0, &job.header, Ok(&mut reply));
        }
        serve_caller(Some(self.node.peer(caller.clone())));
        let outcome =
            self.serve(|node| run_job((node, caller), [0, 0], job, &mut reply, &mut None));
        if is_init {
            done.remove(&task);
            done.extend(arguments.filter(|_| outcome.is_ok()).map(|it| (task, it)));
        }
        // An error may need the heap.
        heap::switch_to(Some(self.node.endpoint.heap().clone()));
        caller.answer_now(0, &job.header, outcome);
        heap::switch_to(None);
        serve_caller(None);
    }

    /// Runs the user's code for this client.
    fn serve<R>(&self, run: impl FnOnce(&Node) -> R) -> R {
        self.node.catch_up();
        heap::switch_to(Some(self.node.endpoint.heap().clone()));
        self.progress.is_running.store(true, Relaxed);
        let output = run(&self.node);
        self.progress.is_running.store(false, Relaxed);
        heap::switch_to(None);
        output
    }
}
