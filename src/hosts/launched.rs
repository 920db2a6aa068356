//! One bridge that a launcher has started.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_bridge::Key;
use ringleader_bridge::hub::Access;
use ringleader_bridge::launch::{Start, Talk, splice};
use ringleader_shm::sys::{own_executable, wait_readable};

use super::launching::{Launch, Launcher, Setup, Shell, Streams, Transport};
use super::network::{Network, PARALLEL_AFTER_OVERLOAD};
use super::terminal::Prompts;
use crate::base::log::printable;
use crate::base::{Error, ErrorKind, Result, cannot, shut_down};
use crate::supervisor::LaunchLimit;

/// How long the last words of a launcher that has ended may take.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// The pauses before further attempts at a server that is too busy.
const RETRY_PAUSES: [Duration; 4] = [
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_secs(1),
    Duration::from_secs(3),
];

/// A launcher, and the host that it is for.
#[derive(Clone)]
pub(super) struct LaunchRequest {
    pub launcher: Arc<dyn Launcher>,
    pub host: String,
}

impl std::fmt::Debug for LaunchRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.host.fmt(f)
    }
}

/// Dropping it ends the bridge.
pub(super) struct Launched {
    request: LaunchRequest,
    talk: Option<Talk>,
    shell: Option<Shell>,
}

/// What the hub needs to connect to it.
pub(super) type Approach = (Access, Option<OwnedFd>);

fn unwinding<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Launch, "its launcher panicked")))
}

impl LaunchRequest {
    pub fn run(
        &self,
        network: &Network,
        is_plain: bool,
        launch_limit: LaunchLimit<'_>,
    ) -> Result<(Launched, Approach)> {
        let (setup, mut pauses) =
            (unwinding(|| Ok(self.launcher.setup()))?, RETRY_PAUSES.into_iter());
        let error = loop {
            let is_retry = pauses.len() < RETRY_PAUSES.len();
            let error = match self.attempt(&setup, network, is_plain, launch_limit, is_retry) {
                Ok(launched) => return Ok(launched),
                Err(error) => error,
            };
            let is_overload = setup.is_overload.zip(error.stderr()).is_some_and(|(is, it)| is(it));
            let next = pauses.next().map(|pause| Instant::now() + pause);
            if !is_overload
                || next.is_none()
                || launch_limit.deadline.is_some_and(|it| next > Some(it))
            {
                break error;
            }
            setup.launches.iter().for_each(|it| it.lower_to(PARALLEL_AFTER_OVERLOAD));
            if wait_readable(&[launch_limit.abort], next).is_some() {
                return Err(shut_down());
            }
        };
        Err(match setup.hint.filter(|_| error.kind() == ErrorKind::Launch) {
            Some(hint) => Error::new(error.kind(), format!("{}; {hint}", error.message()))
                .with_exit_of(&error),
            None => error,
        })
    }

    fn attempt(
        &self,
        setup: &Setup,
        network: &Network,
        is_plain: bool,
        launch_limit: LaunchLimit<'_>,
        is_retry: bool,
    ) -> Result<(Launched, Approach)> {
        let Network { deployment, artifact_cache, retries, .. } = network;
        let (Self { launcher, host }, LaunchLimit { deadline, abort }) = (self, launch_limit);
        let left =
            || deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        let key = Key::generate()?;
        let late =
            || Error::new(ErrorKind::Launch, "its turn did not come within the start-up timeout");
        let limits = setup.launches.as_deref().into_iter().chain(is_retry.then_some(retries));
        let permits =
            limits.map(|it| it.acquire(left()).ok_or_else(late)).collect::<Result<Vec<_>>>()?;
        if wait_readable(&[abort], Some(Instant::now())).is_some() {
            return Err(shut_down());
        }
        let launch = Launch { host, timeout: left(), leaves_signals: deployment.leaves_signals };
        let mut shell = unwinding(|| launcher.launch(&launch))?;
        let (streams, prompts) = (shell.streams.take(), shell.allow_prompts(host));
        let mut launched = Launched { request: self.clone(), talk: None, shell: Some(shell) };
        let approach = || {
            let Streams { stdin, stdout, stderr } =
                streams.ok_or_else(|| Error::invalid("its shell has been used before"))?;
            let prompts = prompts?;
            let talk = launched.talk.insert(Talk::new(stdin, stdout, stderr, deadline)?);
            let program = deployment.command.file().map_or_else(own_executable, Ok);
            let start = Start {
                plan: &setup.plan,
                artifact_cache,
                program: &program.map_err(|cause| cannot("open this executable", cause))?,
                arguments: &deployment.command.arguments[1..],
                key: &key,
                is_plain,
                has_artifacts: deployment.artifacts.paths().next().is_some(),
                abort,
            };
            let address = talk.start(start, || {
                prompts.into_iter().for_each(Prompts::end_after_login);
                drop(permits);
            })?;
            let (address, stream) = match unwinding(|| launcher.connect(host, address))? {
                Transport::Tcp(address) => (address, None),
                Transport::Stream(reader, writer) => {
                    (String::new(), Some(splice(reader, writer)?.into()))
                }
                Transport::Shell => {
                    talk.stream(abort)?;
                    let copy = talk.as_fd().try_clone_to_owned();
                    (String::new(), Some(copy.map_err(|cause| cannot("copy a descriptor", cause))?))
                }
            };
            Ok((Access { address, key: key.clone(), is_plain }, stream))
        };
        match approach() {
            Ok(approach) => Ok((launched, approach)),
            Err(error) => Err(launched.fail(error)),
        }
    }
}

impl Launched {
    /// Adds how the launcher has ended, and what it has printed, to `error`.
    pub fn fail(mut self, error: Error) -> Error {
        let Some(talk) = self.talk.as_ref().filter(|_| error.kind() == ErrorKind::Launch) else {
            return error;
        };
        talk.close();
        let status = self.shell.as_mut().and_then(Shell::status).filter(|it| !it.success());
        let message =
            status.map_or(error.message().into(), |it| format!("{} ({it})", error.message()));
        let tail = printable(
            &talk.tail(LAST_WORDS).into_iter().filter(|&it| it != b'\r').collect::<Vec<_>>(),
        );
        Error::new(error.kind(), message).with_exit(status, tail)
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        // Its stdout stays open, so that it does not die of writing there.
        self.talk.iter().for_each(Talk::close);
        let LaunchRequest { launcher, host } = &self.request;
        self.shell
            .take()
            .map(|shell| catch_unwind(AssertUnwindSafe(|| launcher.kill(host, shell))));
    }
}
