#!/bin/sh
# usage: aarch64.sh COMMAND...
#
# Runs COMMAND in a user namespace in which qemu runs every aarch64 program, as workers are. It needs
# Linux 6.7 or later, and Debian's qemu-user-static and libc6-arm64-cross.
set -eu
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
exec unshare -Urm sh -ec '
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
    exec "$@"' sh "$@"
