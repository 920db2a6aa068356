//! Writes what the members of a cluster do as a JSON array of Chrome's trace events, which Perfetto
//! opens even if its end is missing. A thread of its own does the writing.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use ringleader_shm::lock;
use ringleader_shm::sys::{monotonic_nanos, spawn_thread};

use crate::node::cannot;
use crate::protocol::{Card, Moment, Step};
use crate::supervision::Supervisor;
use crate::task::registry;
use crate::{Error, Membership, Result, WorkerId, log};

/// The most moments that wait to be written, and the most jobs that wait for their other half.
const MAX_WAITING: usize = 1 << 20;

enum Entry {
    /// With the time at which it has arrived.
    Moment(Card, Moment, u64),
    Death(WorkerId, String, u64),
    End,
}

pub(crate) struct Timeline {
    entries: mpsc::Sender<Entry>,
    waiting: Arc<AtomicUsize>,
    dropped: AtomicUsize,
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
    pub(super) fn start(path: &Path, supervisor: &Supervisor) -> Result<Arc<Self>> {
        let path = own_path(path);
        let unwritable =
            |cause| Error::invalid(format!("cannot write the timeline {path:?}: {cause}"));
        let file = BufWriter::new(File::create(&path).map_err(unwritable)?);
        let ((entries, received), waiting) = (mpsc::channel(), Arc::<AtomicUsize>::default());
        let (mut scribe, count) = (Scribe::new(file), waiting.clone());
        let write = move || {
            if let Err(cause) = scribe.write_all(&received, &count) {
                log::warn(format_args!("the timeline {path:?} is cut short: {cause}"));
            }
        };
        let thread =
            spawn_thread("rl-timeline", write).map_err(|cause| cannot("start a thread", cause))?;
        let deaths = entries.clone();
        supervisor.on_membership(move |change| {
            if let Membership::Died(worker, why) = change {
                let _ = deaths.send(Entry::Death(*worker, why.message().into(), monotonic_nanos()));
            }
            true
        });
        Ok(Arc::new(Self { entries, waiting, dropped: 0.into(), thread: Mutex::new(Some(thread)) }))
    }

    pub(super) fn record(&self, card: Card, moment: Moment) {
        if self.waiting.load(Relaxed) >= MAX_WAITING {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        self.waiting.fetch_add(1, Relaxed);
        let _ = self.entries.send(Entry::Moment(card, moment, monotonic_nanos()));
    }

    /// Waits until the file is whole.
    pub fn finish(&self) {
        let _ = self.entries.send(Entry::End);
        lock(&self.thread).take().map(JoinHandle::join);
        if let dropped @ 1.. = self.dropped.swap(0, Relaxed) {
            log::warn(format_args!(
                "the timeline lacks {dropped} moments, which came faster than they could be written"
            ));
        }
    }
}

fn json_string(text: &str) -> String {
    let mut json = String::new();
    write_json::string(&mut json, text);
    json
}

/// A moment on a member's thread, by the leader's clock.
#[derive(Clone, Copy)]
struct Spot {
    member: WorkerId,
    thread: u32,
    time: u64,
}

struct Scribe {
    file: BufWriter<File>,
    began: u64,
    /// For each other host, what to add to its times: the least by which a moment has been late.
    offsets: HashMap<u32, i64>,
    /// For each member that has been named, the jobs that it is running, with their own times.
    running: HashMap<WorkerId, Vec<(Spot, Moment)>>,
    /// By caller, callee and call.
    halves: HashMap<(WorkerId, WorkerId, u64), Spot>,
    arrows: u64,
}

fn name_of(task: u64) -> String {
    json_string(registry::all().get(&task).map_or("a task of another build", |it| it.name()))
}

impl Scribe {
    fn new(file: BufWriter<File>) -> Self {
        let (offsets, running, halves) = Default::default();
        Self { file, began: monotonic_nanos(), offsets, running, halves, arrows: 0 }
    }

    fn write_all(
        &mut self,
        entries: &mpsc::Receiver<Entry>,
        waiting: &AtomicUsize,
    ) -> io::Result<()> {
        write!(
            self.file,
            r#"[{{"ph":"M","pid":1,"name":"process_name","args":{{"name":"leader"}}}}"#
        )?;
        self.running.insert(WorkerId::LEADER, Vec::new());
        loop {
            let entry = match entries.try_recv() {
                Ok(entry) => entry,
                Err(_) => self.file.flush().map(|()| entries.recv().unwrap_or(Entry::End))?,
            };
            match entry {
                Entry::Moment(card, moment, arrived) => {
                    waiting.fetch_sub(1, Relaxed);
                    self.moment(card, moment, arrived)?;
                }
                Entry::Death(member, why, time) => {
                    self.cut_short(member, time)?;
                    self.event(
                        Spot { member, thread: 0, time },
                        format_args!(
                            r#""ph":"i","s":"p","name":"died","args":{{"why":{}}}"#,
                            json_string(&why)
                        ),
                    )?;
                }
                Entry::End => break,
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

    fn moment(&mut self, card: Card, moment: Moment, arrived: u64) -> io::Result<()> {
        let late = arrived.wrapping_sub(moment.time) as i64;
        let offset =
            *self.offsets.entry(card.host).and_modify(|it| *it = late.min(*it)).or_insert(late);
        let time =
            if card.host == 0 { moment.time } else { moment.time.wrapping_add_signed(offset) };
        let (spot, Moment { step, other, call, task, .. }) =
            (Spot { member: card.id, thread: moment.thread, time }, moment);
        if !self.running.contains_key(&card.id) {
            let name = format!("worker {} (pid {})", card.id, card.pid);
            self.event(
                spot,
                format_args!(r#""ph":"M","name":"process_name","args":{{"name":"{name}"}}"#),
            )?;
        }
        let running = self.running.entry(card.id).or_default();
        match step {
            Step::Called => {
                self.slice(spot, "call", task, 1)?;
                self.half((card.id, other, call), spot, task, |began| (spot, began))
            }
            Step::Began => {
                running.push((spot, moment));
                // An item of a pipeline has no call.
                if call >> 62 == 0 {
                    self.half((other, card.id, call), spot, task, |called| (called, spot))
                } else {
                    Ok(())
                }
            }
            Step::Ended => {
                let at = running.iter().rposition(|it| it.0.thread == spot.thread);
                let Some((spot, began)) = at.map(|at| running.remove(at)) else { return Ok(()) };
                self.slice(spot, "running", task, moment.time.saturating_sub(began.time))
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
