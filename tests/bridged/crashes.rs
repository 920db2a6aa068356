//! A bridge is killed at each step of each protocol.

#![cfg(debug_assertions)]

use std::path::{Path, PathBuf};

use ringleader_shm::crash::Point;

use crate::common::*;
use crate::crash_points::use_everything;
use crate::stand::Stand;

/// The leader's own bridge inherits it. No other process that does passes a bridge's points.
const FOR_THE_HUB: &str = "RINGLEADER_CRASH_AT";
const FOR_A_HOST: &str = "HOST_CRASHES_AT";
/// Two chunks.
const LEN: usize = 300_000;

/// The first pass of a point is on the way to a worker. The later one is for a second connection,
/// a second worker, an answer, or a link between workers.
fn cases(variable: &str, own: &[Point], folder: &Path) -> Vec<Vec<String>> {
    use Point::*;
    let passes = |point| match point {
        SessionBegun | HandshakeSent | AnswerTaken | OfferTaken | OfferMade => vec![1],
        HelloSent | FrameDelivered | BlockAnnounced | ChunkStored | TokenReturned => vec![1],
        FrameTaken | FrameArrived => vec![1, 8],
        _ => vec![1, 2],
    };
    let case = |point, nth| {
        vec![format!("{variable}={point:?}:{nth}:{}/{point:?}-{nth}", folder.display())]
    };
    let points = own.iter().chain(Point::OF_BRIDGES);
    points.flat_map(|&point| passes(point).into_iter().map(move |nth| case(point, nth))).collect()
}

/// A leader with a worker of its own, and one on each of two hosts.
struct Scene {
    stands: [Stand; 2],
    is_hub_doomed: bool,
    proof: PathBuf,
}

impl Scene {
    fn new() -> Self {
        let is_hub_doomed = std::env::var_os(FOR_THE_HUB).is_some();
        let plan = std::env::var(if is_hub_doomed { FOR_THE_HUB } else { FOR_A_HOST }).unwrap();
        let (spared, doomed) = (format!("--unset={FOR_THE_HUB}"), format!("{FOR_THE_HUB}={plan}"));
        let stands = [if is_hub_doomed { &spared } else { &doomed }, &spared];
        let proof = plan.splitn(3, ':').last().unwrap().into();
        Self { stands: stands.map(|it| Stand::behind(&[it], &[])), is_hub_doomed, proof }
    }

    /// Until the bridge has died, and once more.
    fn work(&self, cluster: &Cluster, [here, far, other]: [Worker; 3]) {
        let doomed = [far.clone(), other.clone()][..1 + usize::from(self.is_hub_doomed)].to_vec();
        let check = |error: &Error| {
            let origin = error.origin();
            assert!(origin.kind() == ErrorKind::WorkerDied && self.proof.exists(), "{error:?}");
            assert!(doomed.iter().any(|it| Some(it.id()) == origin.worker()), "{error:?}");
            assert_eq!(origin.exit_status(), None, "{error:?}");
        };
        let (log, mut outcomes) = (Log::new(), Vec::new());
        // In a circle, so that each bridge has a link proposed to it and one by it.
        let pairs = [(&far, &other), (&here, &far), (&other, &here)];
        for (one, next) in pairs.into_iter().cycle() {
            let is_last = self.proof.exists();
            let logged = far.spawn(log.job(outcomes.len() as u64));
            use_everything(one, next, LEN).iter().for_each(check);
            outcomes.push(logged.wait().inspect_err(check));
            if is_last {
                break;
            }
        }
        until(|| doomed.iter().all(|it| !it.is_alive() && has_ended(it.pid())));
        let lines = log.lines();
        for (line, outcome) in (0..).zip(outcomes) {
            let runs = lines.iter().filter(|&&it| it == line).count();
            let is_true = match &outcome {
                Ok(_) => runs == 1,
                Err(error) => runs <= error.is_outcome_unknown().into(),
            };
            assert!(is_true, "{runs} runs, and {outcome:?}");
        }
        assert!(here.is_alive() && cluster.workers().contains(&other) != self.is_hub_doomed);
    }

    fn play(&self) {
        let hosts = self.stands.iter().map(Stand::host);
        // Only the hub comes back by itself.
        match local(1).connect_all(hosts).replace_dead_workers(self.is_hub_doomed).start() {
            Ok(cluster) => {
                let workers = cluster.workers();
                if self.proof.exists() {
                    // They are lost already, or behind a second hub. A call settles which.
                    workers.iter().for_each(|it| drop(it.call(add::job(1, 2))));
                } else {
                    self.work(&cluster, workers.try_into().unwrap());
                }
                self.recover(&cluster);
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Launch, "{error:?}"),
        }
        assert!(self.proof.exists());
        until(|| held().unwrap() == 0);
        for stand in &self.stands {
            let maps = || std::fs::read_to_string(format!("/proc/{}/maps", stand.pid())).unwrap();
            until(|| !maps().contains("/memfd:") && children_of(stand.pid()).is_empty());
        }
    }

    /// While the workers live, since their end would hide what they have leaked.
    fn recover(&self, cluster: &Cluster) {
        until(|| cluster.workers().len() == 2 + usize::from(self.is_hub_doomed));
        let workers = cluster.workers();
        let errors = use_everything(&workers[0], &workers[1], LEN);
        assert!(errors.is_empty(), "{errors:?}");
        until(|| {
            held().unwrap() == 0 && workers.iter().all(|it| it.call(held::job()).unwrap() == 0)
        });
    }
}

#[test]
fn the_death_of_a_hosts_bridge_at_any_step_hangs_nobody_and_leaks_nothing() {
    let folder = tempfile::tempdir().unwrap();
    alone_with_each(cases(FOR_A_HOST, Point::OF_HOSTS, folder.path()), || Scene::new().play());
}

#[test]
fn the_death_of_the_hub_at_any_step_hangs_nobody_and_leaks_nothing() {
    let folder = tempfile::tempdir().unwrap();
    alone_with_each(cases(FOR_THE_HUB, Point::OF_THE_HUB, folder.path()), || Scene::new().play());
}
