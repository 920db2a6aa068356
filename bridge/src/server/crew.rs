//! The workers of one session. To each of them, the bridge looks like its leader.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringleader_shm::crash::Point;
use ringleader_shm::link::{HalfLink, Introduction, RelayEnd};
use ringleader_shm::roster::{Key, Seat};
use ringleader_shm::sys::{
    Flag, Process, Program, Socket, Spawned, WorkingDir, survive_termination_signals,
};
use rustix::io::Errno;

use super::House;
use crate::launch::{ADDRESS_VARIABLE, STORE_VARIABLE};
use crate::lifeline::{End, Lifeline};
use crate::message::{Control, HUB, Recipe, WorkerNews, field_of};
use crate::relay::{Relay, Source};
use crate::{Error, Result};

/// The most bytes of one stream that are on their way to the leader, before the worker has to wait.
const OUTPUT_WINDOW: usize = 64 << 10;
/// As much as a pipe can be made to hold without privilege.
const MAX_PIPE: usize = 1 << 20;
const MAX_TABLE: u64 = 64 << 20;
/// A program that has just been stored is still open for writing in any child that another session
/// is starting, until that has executed.
const BUSY_TRIES: u32 = 50;

enum Life {
    Own(Process),
    Shared(Lifeline),
}

impl Life {
    fn kill(&self) {
        match self {
            Self::Own(process) => process.kill(),
            Self::Shared(lifeline) => lifeline.kill(),
        }
    }
}

impl AsFd for Life {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Own(process) => process.as_fd(),
            Self::Shared(lifeline) => lifeline.as_fd(),
        }
    }
}

struct Tap {
    pipe: OwnedFd,
    unprinted: usize,
    is_watched: bool,
}

struct Hand {
    life: Life,
    seat: Seat,
    /// Until it has answered.
    greeting: Option<(Socket, HalfLink, Flag)>,
    taps: [Option<Tap>; 2],
}

pub(super) struct Crew<'a> {
    house: &'a House,
    program: PathBuf,
    recipe: Recipe,
    base: WorkingDir,
    hands: BTreeMap<u32, Hand>,
}

fn tell(relay: &mut Relay, id: u32, news: WorkerNews) {
    relay.network.tell(HUB, Control::Worker(id, news));
}

/// This process's environment with some changes.
pub(super) fn environment(changes: &[(OsString, Option<OsString>)]) -> Vec<OsString> {
    let mut variables: BTreeMap<_, _> =
        std::env::vars_os().map(|(name, it)| (name, Some(it))).collect();
    variables.extend(changes.iter().cloned());
    variables.retain(|name, _| name != ADDRESS_VARIABLE && name != STORE_VARIABLE);
    variables
        .into_iter()
        .filter_map(|(name, value)| Some([name, value?].join(OsStr::new("="))))
        .collect()
}

impl<'a> Crew<'a> {
    pub fn new(house: &'a House, program: PathBuf, recipe: Recipe) -> Self {
        Self { house, program, recipe, base: WorkingDir::current(), hands: BTreeMap::new() }
    }

    pub fn hear(&mut self, relay: &mut Relay, id: u32, news: WorkerNews) -> Result<()> {
        match (news, self.hands.get_mut(&id)) {
            (WorkerNews::Start(greeting), None) => {
                if let Err(why) = self.start(relay, id, greeting) {
                    tell(relay, id, WorkerNews::Ended(End::Failed(why)));
                }
            }
            (WorkerNews::Kill, hand) => hand.into_iter().for_each(|hand| hand.life.kill()),
            (WorkerNews::Printed(stream @ 0..2, bytes), hand) => {
                if let Some(hand) = hand {
                    hand.taps[stream]
                        .iter_mut()
                        .for_each(|it| it.unprinted = it.unprinted.saturating_sub(bytes));
                    hand.read_output(relay, id, stream, 0);
                }
            }
            _ => return Err(Error::malformed()),
        }
        Ok(())
    }

    fn start(&mut self, relay: &mut Relay, id: u32, mut greeting: Vec<u8>) -> Result<()> {
        relay.allow_for_line(self.hands.len());
        // A standing bridge has other clients, and ends when its owner says so.
        if self.house.launcher.is_some() && field_of(&greeting, "leave_signals") == Some(true) {
            survive_termination_signals()?;
        }
        let standing = self.house.standing.as_ref().filter(|_| self.recipe.is_shared);
        let heap = relay.endpoint.heap();
        // A shared worker may keep what it has been sent for longer than the session lasts.
        let seat = heap.roster().admit(standing.is_none().then(|| heap.key()))?;
        let ((half, rings), (socket, theirs), poke) =
            (relay.endpoint.offer()?, Socket::pair()?, Flag::new()?);
        let keys =
            format!("key={}\ninbox={}\nyour_key={}\n", heap.key().0, half.inbox().0, seat.key().0);
        greeting.extend_from_slice(keys.as_bytes());
        let (life, pipes) = match standing {
            Some(standing) => (Life::Shared(standing.lodge_client(&theirs)?), [None, None]),
            None => self.spawn(&theirs).map(|it| (Life::Own(it.process), it.output.map(Some)))?,
        };
        let taps = pipes.map(|pipe| Some(Tap { pipe: pipe?, unprinted: 0, is_watched: false }));
        let greeted = (socket.send(&greeting, &[rings.as_fd(), poke.as_fd(), heap.roster_file()]))
            .and_then(|()| relay.poller.watch(&life, Source::Life, id))
            .and_then(|()| relay.poller.watch(&socket, Source::Greeting, id));
        let mut hand = Hand { life, seat, greeting: Some((socket, half, poke)), taps };
        if let Err(cause) = greeted {
            hand.unwatch(relay);
            // A shared worker waits for the greeting until the socket is closed.
            hand.greeting = None;
            hand.finish();
            return Err(cause.into());
        }
        Point::WorkerGreeted.pass();
        (0..2).for_each(|stream| hand.read_output(relay, id, stream, 0));
        self.hands.insert(id, hand);
        Ok(())
    }

    fn spawn(&self, socket: &Socket) -> Result<Spawned> {
        let Recipe { arguments, environment: changes, folder, .. } = &self.recipe;
        let (environment, folder) = (&environment(changes), folder.as_ref().map(Path::new));
        let program = Program {
            path: self.program.as_os_str(),
            arguments,
            environment,
            base: &self.base,
            folder,
            socket,
        };
        let mut spawned = program.spawn();
        for _ in 0..BUSY_TRIES {
            if spawned.as_ref().is_err_and(|it| it.kind() == ErrorKind::ExecutableFileBusy) {
                std::thread::sleep(Duration::from_millis(2));
                spawned = program.spawn();
            }
        }
        spawned.map_err(|cause| match folder {
            Some(folder) if !folder.is_dir() => {
                Error::broken(format!("its working folder {folder:?} is not a folder"))
            }
            _ => Error::from(cause).during(format_args!("cannot start {:?}", self.program)),
        })
    }

    pub fn ready(&mut self, relay: &mut Relay, source: Source, id: u32) {
        let Some(hand) = self.hands.get_mut(&id) else { return };
        match source {
            Source::Stdout => hand.read_output(relay, id, 0, 0),
            Source::Stderr => hand.read_output(relay, id, 1, 0),
            Source::Greeting => hand.hear_greeting(relay, id),
            _ => self.bury(relay, id),
        }
    }

    pub fn read_all_output(&mut self, relay: &mut Relay) {
        self.hands.iter_mut().for_each(|(&id, hand)| hand.read_all_output(relay, id));
    }

    fn bury(&mut self, relay: &mut Relay, id: u32) {
        let Some(mut hand) = self.hands.remove(&id) else { return };
        hand.hear_greeting(relay, id);
        relay.close_line(id.into());
        hand.read_all_output(relay, id);
        hand.unwatch(relay);
        tell(relay, id, WorkerNews::Ended(hand.finish()));
        relay.review_soon();
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.hands.values().for_each(|hand| hand.life.kill());
        for hand in std::mem::take(&mut self.hands).into_values() {
            match hand.life {
                Life::Own(_) => drop(hand.finish()),
                Life::Shared(_) => hand.seat.hand_over(),
            }
        }
    }
}

impl Hand {
    fn hear_greeting(&mut self, relay: &mut Relay, id: u32) {
        let Some(answer) = self.greeting.as_ref().and_then(|it| it.0.receive().transpose()) else {
            return;
        };
        let Some((socket, half, poke)) = self.greeting.take() else { return };
        relay.poller.remove(&socket);
        self.read_all_output(relay, id);
        let join = || {
            let answer = answer?;
            let mut files = answer.descriptors.into_iter();
            // Anything else is for the leader to complain of.
            if let Some((inbox, bells)) =
                field_of(&answer.bytes, "inbox").map(Key).zip(files.next())
            {
                let link =
                    half.join(socket, Introduction { process: self.seat.key(), inbox, bells })?;
                relay.add_line(id.into(), HUB, RelayEnd::new(link), poke)?;
                Point::AnswerTaken.pass();
            }
            Ok::<_, Error>(WorkerNews::Greeted(
                answer.bytes,
                files.next().map(read_table).transpose()?,
            ))
        };
        match join() {
            Ok(news) => tell(relay, id, news),
            Err(why) => {
                self.life.kill();
                tell(relay, id, WorkerNews::Ended(End::Failed(why.during("cannot link to it"))));
            }
        }
    }

    fn read_all_output(&mut self, relay: &mut Relay, id: u32) {
        (0..2).for_each(|stream| self.read_output(relay, id, stream, MAX_PIPE));
    }

    /// Sends on what the window allows, or `at_least` so much.
    fn read_output(&mut self, relay: &mut Relay, id: u32, stream: usize, at_least: usize) {
        let Some(tap) = &mut self.taps[stream] else { return };
        let (limit, mut chunk) = (OUTPUT_WINDOW.max(tap.unprinted + at_least), [0; 16 << 10]);
        let mut is_over = false;
        while tap.unprinted < limit && !is_over {
            match rustix::io::read(&tap.pipe, &mut chunk) {
                Ok(len @ 1..) => {
                    tap.unprinted += len;
                    tell(relay, id, WorkerNews::Output(stream, chunk[..len].into()));
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Ok(0) | Err(_) => is_over = true,
            }
        }
        match (tap.is_watched, tap.unprinted < OUTPUT_WINDOW && !is_over) {
            (false, true) => {
                tap.is_watched = relay.poller.watch(&tap.pipe, Source::OUTPUT[stream], id).is_ok()
            }
            (true, false) => {
                relay.poller.remove(&tap.pipe);
                tap.is_watched = false;
            }
            _ => {}
        }
        self.taps[stream].take_if(|_| is_over);
    }

    fn unwatch(&self, relay: &Relay) {
        relay.poller.remove(&self.life);
        self.greeting.iter().for_each(|it| relay.poller.remove(&it.0));
        self.taps.iter().flatten().for_each(|tap| relay.poller.remove(&tap.pipe));
    }

    /// Ends its group, waits for it, and only then frees what it held.
    fn finish(self) -> End {
        self.life.kill();
        let end = match &self.life {
            Life::Own(process) => End::Exited(process.reap().map(ExitStatusExt::into_raw)),
            Life::Shared(lifeline) => lifeline.end().clone(),
        };
        if matches!(end, End::Left) {
            self.seat.hand_over();
        }
        end
    }
}

fn read_table(fd: OwnedFd) -> std::io::Result<Vec<u8>> {
    let file = File::from(fd);
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_TABLE) as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}
