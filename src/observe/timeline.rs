//! Writes what the members of a cluster do as a JSON array of Chrome's trace events, which Perfetto
//! opens even if its end is missing. A thread of its own does the writing.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use ringleader_shm::lock;
use ringleader_shm::sys::{monotonic_nanos, spawn_thread, wait_readable};

use crate::base::event_queue::EventQueue;
use crate::base::{Error, Result, WorkerId, cannot, log};
use crate::protocol::{MemberInfo, Step, TraceEvent};
use crate::runtime::{Node, TraceEntry};
use crate::task::registry;

/// The most jobs that wait for their other half.
const MAX_WAITING: usize = 1 << 20;

pub(crate) struct Timeline {
    entries: Arc<EventQueue<TraceEntry>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A second cluster of this process that is given the same file writes `FILE.2`, and so on.
fn own_path(path: &Path) -> PathBuf {
    static USES: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());
    let (mut uses, mut own) = (lock(&USES), path.as_os_str().to_owned());
    if let count @ 2.. = *uses.entry(path.into()).and_modify(|it| *it += 1).or_insert(1) {
        own.push(format!(".{count}"));
    }
    own.into()
}

impl Timeline {
    /// Call it before any worker starts. It must be [finished](Self::finish).
    pub fn start(path: &Path, node: &Node) -> Result<Self> {
        let path = own_path(path);
        let unwritable =
            |cause| Error::invalid(format!("cannot write the timeline {path:?}: {cause}"));
        let file = BufWriter::new(File::create(&path).map_err(unwritable)?);
        let entries = EventQueue::new().map_err(|cause| cannot("set up the timeline", cause))?;
        let received = entries.clone();
        let write = move || {
            if let Err(cause) = TraceWriter::new(file).write_all(&received) {
                log::warn(format_args!("the timeline {path:?} is cut short: {cause}"));
            }
        };
        let thread =
            spawn_thread("rl-timeline", write).map_err(|cause| cannot("start a thread", cause))?;
        node.trace.get_or_init(|| entries.clone());
        Ok(Self { entries, thread: Mutex::new(Some(thread)) })
    }

    /// Waits until the file is whole.
    pub fn finish(&self) {
        self.entries.push(TraceEntry::End);
        lock(&self.thread).take().map(JoinHandle::join);
        if let dropped @ 1.. = self.entries.dropped.swap(0, Relaxed) {
            log::warn(format_args!(
                "the timeline lacks {dropped} events, which came faster than they could be written"
            ));
        }
    }
}

fn json_string(text: &str) -> String {
    let mut json = String::new();
    write_json::string(&mut json, text);
    json
}

/// A time on a member's thread, by the leader's clock.
#[derive(Clone, Copy)]
struct Spot {
    member: WorkerId,
    thread: u32,
    time: u64,
}

struct TraceWriter {
    file: BufWriter<File>,
    began: u64,
    /// For each other host, what to add to its times: the least by which an event has been late.
    offsets: HashMap<u32, i64>,
    /// For each member that has been named, the jobs that it is running, with their own times.
    running: HashMap<WorkerId, Vec<(Spot, TraceEvent)>>,
    /// By caller, callee and call.
    halves: HashMap<(WorkerId, WorkerId, u64), Spot>,
    arrows: u64,
}

fn name_of(task: u64) -> String {
    json_string(registry::find(task).map_or("a task of another build", |it| it.name()))
}

impl TraceWriter {
    fn new(file: BufWriter<File>) -> Self {
        let (offsets, running, halves) = Default::default();
        Self { file, began: monotonic_nanos(), offsets, running, halves, arrows: 0 }
    }

    fn write_all(&mut self, entries: &EventQueue<TraceEntry>) -> io::Result<()> {
        write!(
            self.file,
            r#"[{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"leader"}}}}"#
        )?;
        self.running.insert(WorkerId::LEADER, Vec::new());
        let mut batch = Vec::new().into_iter();
        loop {
            let Some(entry) = batch.next() else {
                self.file.flush()?;
                wait_readable(&[entries.flag.as_fd()], None);
                entries.flag.lower();
                batch = entries.take().into_iter();
                continue;
            };
            match entry {
                TraceEntry::Event(info, event, arrived) => self.add(info, event, arrived)?,
                TraceEntry::Death(member, why, time) => {
                    self.cut_short(member, time)?;
                    self.event(
                        Spot { member, thread: 0, time },
                        format_args!(
                            r#""ph":"i","s":"p","name":"died","args":{{"why":{}}}"#,
                            json_string(&why)
                        ),
                    )?;
                }
                TraceEntry::End => break,
            }
        }
        let members: Vec<_> = self.running.keys().copied().collect();
        members.into_iter().try_for_each(|member| self.cut_short(member, monotonic_nanos()))?;
        self.file.write_all(b"]\n").and_then(|()| self.file.flush())
    }

    fn event(
        &mut self,
        Spot { member, thread, time }: Spot,
        rest: fmt::Arguments<'_>,
    ) -> io::Result<()> {
        let micros = time.saturating_sub(self.began) as f64 / 1e3;
        write!(self.file, ",\n{{\"pid\":{member},\"tid\":{thread},\"ts\":{micros:.3},{rest}}}")
    }

    fn slice(&mut self, spot: Spot, category: &str, task: u64, nanos: u64) -> io::Result<()> {
        let micros = nanos as f64 / 1e3;
        self.event(
            spot,
            format_args!(
                r#""ph":"X","cat":"{category}","name":{},"dur":{micros:.3}"#,
                name_of(task)
            ),
        )
    }

    fn cut_short(&mut self, member: WorkerId, time: u64) -> io::Result<()> {
        self.halves.retain(|key, _| key.1 != member);
        let mut jobs = self.running.remove(&member).into_iter().flatten();
        jobs.try_for_each(|(spot, began)| {
            self.slice(spot, "unfinished", began.task, time.saturating_sub(spot.time))
        })
    }

    fn add(&mut self, info: MemberInfo, event: TraceEvent, arrived: u64) -> io::Result<()> {
        let late = arrived.wrapping_sub(event.time) as i64;
        let offset =
            *self.offsets.entry(info.host).and_modify(|it| *it = late.min(*it)).or_insert(late);
        let time = if info.host == 0 { event.time } else { event.time.wrapping_add_signed(offset) };
        let (spot, TraceEvent { step, other, call, task, .. }) =
            (Spot { member: info.id, thread: event.thread, time }, event);
        if !self.running.contains_key(&info.id) {
            let name = format!("worker {} (pid {})", info.id, info.pid);
            self.event(
                spot,
                format_args!(r#""ph":"M","name":"process_name","args":{{"name":"{name}"}}"#),
            )?;
        }
        let running = self.running.entry(info.id).or_default();
        match step {
            Step::Called => {
                self.slice(spot, "call", task, 1)?;
                self.half((info.id, other, call), spot, task, |began| (spot, began))
            }
            Step::Began => {
                running.push((spot, event));
                // An item of a pipeline has no call.
                if call >> 62 == 0 {
                    self.half((other, info.id, call), spot, task, |called| (called, spot))
                } else {
                    Ok(())
                }
            }
            Step::Ended => {
                let at = running.iter().rposition(|it| it.0.thread == spot.thread);
                let Some((spot, began)) = at.map(|at| running.remove(at)) else { return Ok(()) };
                self.slice(spot, "running", task, event.time.saturating_sub(began.time))
            }
        }
    }

    /// Once both a job's submission and its start are known, draws the wait between them and an arrow.
    fn half(
        &mut self,
        key: (WorkerId, WorkerId, u64),
        spot: Spot,
        task: u64,
        order: impl FnOnce(Spot) -> (Spot, Spot),
    ) -> io::Result<()> {
        let Some((called, began)) = self.halves.remove(&key).map(order) else {
            // Jobs that were taken back never start.
            if self.halves.len() >= MAX_WAITING {
                self.halves.clear();
            }
            self.halves.insert(key, spot);
            return Ok(());
        };
        self.arrows += 1;
        let (id, name) = (self.arrows, name_of(task));
        for (phase, time) in [("b", called.time.min(began.time)), ("e", began.time)] {
            let rest = format_args!(
                r#""ph":"{phase}","cat":"queued","name":"queued","id2":{{"local":{id}}},"args":{{"task":{name}}}"#
            );
            self.event(Spot { time, ..began }, rest)?;
        }
        self.event(called, format_args!(r#""ph":"s","cat":"call","name":"call","id":{id}"#))?;
        self.event(began, format_args!(r#""ph":"f","bp":"e","cat":"call","name":"call","id":{id}"#))
    }
}
