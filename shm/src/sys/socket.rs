//! The Unix socket beside each link. It carries greetings and descriptors, never a payload.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sendmsg, socketpair,
};
use nix::sys::stat::{SFlag, fstat};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};

const MAX_DESCRIPTORS: usize = 8;
/// Room for a greeting with the most artifacts, and the most pairs of the longest ids.
const MAX_BYTES: usize = 32 << 10;
/// Tells a program where its socket is, as `descriptor:inode`.
pub(super) const VARIABLE: &str = "RINGLEADER_SOCKET";

/// Waits until one of `fds` is readable or has hung up, and returns the first such one's place.
pub fn wait_readable(fds: &[BorrowedFd<'_>], deadline: Option<Instant>) -> Option<usize> {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    loop {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        if poll(&mut fds, left.and_then(|it| it.try_into().ok()).as_ref()) != Err(Errno::INTR) {
            return fds.iter().position(|fd| !fd.revents().is_empty());
        }
    }
}

/// Whether the process that connected a Unix socket runs as this one's user.
pub fn is_same_user(socket: impl AsFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|it| it.uid == rustix::process::geteuid())
}

/// One end of a pair of packet sockets. Only [`Self::next`] blocks.
#[derive(Debug)]
pub struct Socket(OwnedFd);

/// One packet. No bytes means that the other end is closed.
#[derive(Debug)]
pub struct Message {
    /// Its first 32 KiB.
    pub bytes: Vec<u8>,
    /// The descriptors that came with it.
    pub descriptors: Vec<OwnedFd>,
}

impl Socket {
    /// Makes two connected sockets.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((Self(a), Self(b)))
    }

    /// The number that tells this socket from any other that has the same descriptor.
    pub(super) fn inode(&self) -> io::Result<u64> {
        Ok(fstat(&self.0)?.st_ino)
    }

    /// Takes the socket that the parent left. It succeeds at most once in a process, and never in
    /// the programs that the process starts, which inherit the variable but not the socket.
    pub fn inherited() -> Option<Self> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        let place = std::env::var(VARIABLE).ok()?;
        let (fd, inode) = place.split_once(':')?;
        let (fd, inode): (RawFd, u64) = (fd.parse().ok()?, inode.parse().ok()?);
        // SAFETY: it is not -1, and `fstat` only fails on a number that is not open.
        let stat = (fd >= 0).then(|| fstat(unsafe { BorrowedFd::borrow_raw(fd) }))?.ok()?;
        let kind = SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT;
        let is_ours = kind == SFlag::S_IFSOCK && stat.st_ino == inode;
        if !is_ours || TAKEN.swap(true, Relaxed) {
            return None;
        }
        // SAFETY: it is open, the parent made it for this call, and `TAKEN` admits one owner.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
        Some(Self(fd))
    }

    /// Sends one packet with up to eight descriptors.
    pub fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        if descriptors.len() > MAX_DESCRIPTORS {
            return Err(Errno::TOOMANYREFS.into());
        }
        let numbers: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!numbers.is_empty()).then_some(ControlMessage::ScmRights(&numbers));
        // A send that never waits cannot be interrupted.
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(bytes)], rights.as_slice(), flags, None)?;
        Ok(())
    }

    /// Waits for the next packet.
    pub fn next(&self) -> io::Result<Message> {
        loop {
            match self.receive()? {
                Some(message) => return Ok(message),
                None => drop(wait_readable(&[self.as_fd()], None)),
            }
        }
    }

    /// Takes the next packet, if there is one. When this process has no room for its descriptors,
    /// that is an error and the packet stays queued.
    pub fn receive(&self) -> io::Result<Option<Message>> {
        // `nix` gives bare numbers, and leaks those of a packet whose descriptors did not all fit.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = vec![0; MAX_BYTES];
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let peeked = loop {
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Ok(peeked) => break peeked,
                Err(Errno::AGAIN) => return Ok(None),
                // A peer that died with unread packets resets us once; what it sent is still here.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(cause) => return Err(cause.into()),
            }
        };
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                descriptors.extend(fds);
            }
        }
        if peeked.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        let discard = || net::recv(&self.0, &mut [0u8; 1], RecvFlags::DONTWAIT);
        while let Err(Errno::INTR | Errno::CONNRESET) = discard() {}
        bytes.truncate(peeked.bytes);
        Ok(Some(Message { bytes, descriptors }))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.0
    }
}
