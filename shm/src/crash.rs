//! Places at which a test can have a process killed. They exist only in debug builds with the
//! feature `crash_points`.
//!
//! With `RINGLEADER_CRASH_AT=POINT:N:FILE`, the first process to come to that point for the Nth
//! time creates the file, and dies of SIGKILL. With `RINGLEADER_STOP_AT` it stops instead, so that
//! others can run on before the test kills it.

macro_rules! points {
    ($($(#[$about:meta])* $group:ident { $($(#[$doc:meta])* $name:ident,)* })*) => {
        /// A step of a protocol.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Point { $($($(#[$doc])* $name,)*)* }

        impl Point {
            /// Every one.
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];
            $($(#[$about])* pub const $group: &[Self] = &[$(Self::$name),*];)*
        }
    };
}

points! {
    /// Those that a process passes when it starts another.
    OF_PARENTS {
        /// A child runs, and its kill switch is not armed.
        ChildStarted,
    }

    /// Those that a worker passes.
    OF_WORKERS {
        /// A frame is in the ring, but its stamp is not.
        FrameWritten,
        /// It is published, and nobody has been woken.
        FramePublished,
        /// A bell has counted a ring, and the kernel has not been told.
        BellCounted,
        /// A thread has marked its bell as sleeping.
        SleepMarked,
        /// It is about to sleep.
        SleepBegins,
        /// It has woken, and is still marked.
        SleepEnded,
        /// A segment is in the socket, and no frame names it.
        SegmentPassed,
        /// A reference is counted for a receiver that has no frame yet.
        BlockGranted,
        /// A receiver has taken over its reference.
        BlockAccepted,
        /// The same for a reference or a channel's end.
        TokenGranted,
        /// A receiver has taken that over.
        TokenAccepted,
        /// It has given up its reference, and has not told the owner.
        TokenReleased,
        /// A worker has read its leader's greeting.
        HandshakeRead,
        /// It has made its end of the link.
        HandshakePrepared,
        /// It has answered, and does not serve yet.
        HandshakeAnswered,
    }

    /// Those that only the leader's own bridge passes.
    OF_THE_HUB {
        /// It has told the leader that a host has joined.
        HostAttached,
        /// It has taken the leader's greeting for a worker, and has not sent it on.
        HandshakeTaken,
        /// It has given the leader the worker's answer, and has no tunnel yet.
        AnswerPassed,
        /// It has counted a token's new holder, and has not told the sender.
        HolderCounted,
    }

    /// Those that only the bridge of another host passes.
    OF_HOSTS {
        /// It has sent a caller its challenge.
        BannerSent,
        /// It has checked the caller's proof, and has not sent its own.
        ProofChecked,
        /// It has welcomed the hub to a new session.
        SessionBegun,
        /// It has started and greeted a worker.
        HandshakeSent,
        /// It has linked to that worker, and has not sent its answer on.
        AnswerTaken,
    }

    /// Those that both pass.
    OF_BRIDGES {
        /// It has called another bridge and sent its proof.
        HelloSent,
        /// It has taken up a worker's offer of a link, and has not told the other host.
        OfferTaken,
        /// It has made the offer on the other host, and has no tunnel yet.
        OfferMade,
        /// It has read a frame from a ring, and has not sent it.
        FrameTaken,
        /// A frame has come, and is in no ring.
        FrameArrived,
        /// A frame with blocks or tokens is in the ring, and its process has not been woken.
        FrameDelivered,
        /// It has sent a chunk of a block.
        ChunkSent,
        /// It has made room for a block that a frame names.
        BlockAnnounced,
        /// It has copied a chunk into its block.
        ChunkStored,
        /// It holds a token for another host, which has no frame yet.
        TokenExported,
        /// It holds a token that has come, and the hub has not heard of that.
        TokenImported,
        /// Nothing else on its host holds a token, and the hub has not heard of that.
        TokenReturned,
    }
}

impl Point {
    /// Says that this process has come here.
    #[inline(always)]
    pub fn pass(self) {
        #[cfg(all(feature = "crash_points", debug_assertions, not(loom)))]
        self.die_if_due();
    }

    #[cfg(all(feature = "crash_points", debug_assertions, not(loom)))]
    fn die_if_due(self) {
        use std::sync::LazyLock;
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

        use nix::sys::signal::{Signal, raise};

        static PASSES: AtomicU64 = AtomicU64::new(0);
        static PLAN: LazyLock<Option<(Point, u64, String, Signal)>> = LazyLock::new(|| {
            let (text, signal) =
                [("CRASH", Signal::SIGKILL), ("STOP", Signal::SIGSTOP)].into_iter().find_map(
                    |(verb, it)| Some((std::env::var(format!("RINGLEADER_{verb}_AT")).ok()?, it)),
                )?;
            let [name, nth, file] = text.splitn(3, ':').collect::<Vec<_>>().try_into().ok()?;
            let point = Point::ALL.iter().find(|it| format!("{it:?}") == name)?;
            Some((*point, nth.parse().ok()?, file.into(), signal))
        });
        if let Some((point, nth, file, signal)) = &*PLAN
            && *point == self
            && PASSES.fetch_add(1, Relaxed) + 1 == *nth
            && std::fs::File::create_new(file).is_ok()
        {
            // To this thread, which would run on for a moment if another took the stop.
            let _ = raise(*signal);
        }
    }
}
