#!/usr/bin/env bash
# usage: aarch64.sh COMMAND...
#
# Runs COMMAND on an emulated aarch64 machine with 64 KiB pages and no network card. Each argument that is
# the absolute path of a file is copied there. The first run builds the kernel, which takes five minutes.
#
# It needs Debian's qemu-system-arm, linux-source, gcc-aarch64-linux-gnu, flex, bison, bc and cpio.
set -euo pipefail
machine=${XDG_CACHE_HOME:-$HOME/.cache}/ringleader-ci/aarch64
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$machine"

# Debian has no kernel with such pages.
build_kernel() (
    sources=(/usr/src/linux-source-*.tar.xz)
    mkdir "$work/linux" && cd "$work/linux"
    tar -xf "${sources[-1]}" --strip-components 1
    printf 'CONFIG_%s=y\n' ARM64_64K_PAGES SMP PRINTK TTY UNIX98_PTYS SERIAL_AMBA_PL011 \
        SERIAL_AMBA_PL011_CONSOLE BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT PROC_FS PROC_CHILDREN SYSFS TMPFS \
        DEVTMPFS NET UNIX INET SECCOMP NAMESPACES USER_NS PID_NS HIGH_RES_TIMERS NO_HZ_IDLE COREDUMP \
        FILE_LOCKING CC_OPTIMIZE_FOR_SIZE >wanted
    export ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
    make -s allnoconfig KCONFIG_ALLCONFIG=wanted
    make -s -j"$(nproc)" Image
    cp arch/arm64/boot/Image "$machine/kernel"
)

# The programs that the tests call. This leaves the host's own lists of packages alone.
fetch_programs() (
    mkdir -p "$work"/apt/{lists,archives}/partial "$work/programs"
    apt=(apt-get -qqy -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Dir::Cache="$work/apt"
        -o Dir::State::Lists="$work/apt/lists" -o Dir::State::Status=/dev/null -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends \
        bash dash coreutils util-linux mount iproute2 make libgcc-s1
    cd "$work/programs"
    for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" .; done
    find . -path ./usr/share -prune -o -print | cpio --quiet -oH newc >"$work/programs.cpio"
    mv "$work/programs.cpio" "$machine/programs"
)

[ -f "$machine/kernel" ] || build_kernel
[ -f "$machine/programs" ] || fetch_programs

mkdir -p "$work"/root/{dev,proc,sys,tmp}
for argument; do
    if [[ $argument == /* && -f $argument ]]; then cp --parents "$argument" "$work/root"; fi
done
cat >"$work/root/init" <<END
#!/bin/bash
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc none /proc && mount -t sysfs none /sys && mount -t devtmpfs none /dev
mkdir /dev/shm /dev/pts && mount -t tmpfs none /dev/shm && mount -t devpts none /dev/pts
ln -s /proc/self/fd /dev/fd && chmod 1777 /tmp && ip link set lo up && ulimit -n 20000
${*@Q} </dev/null 2>&1 | cat
echo "aarch64.sh: exit \${PIPESTATUS[0]}"
END
chmod 755 "$work/root" "$work/root/init"
(cat "$machine/programs" && cd "$work/root" && find . | cpio --quiet -oH newc) >"$work/initrd"

# The end of `init` is a panic, which ends the machine. On tmpfs, programs would count as shared memory.
qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp 2 -m 12G -nic none -nographic -no-reboot \
    -kernel "$machine/kernel" -initrd "$work/initrd" -append 'rootfstype=ramfs panic=-1 loglevel=0' \
    </dev/null | tee "$work/output"
exit "$(sed -n 's/.*aarch64.sh: exit \([0-9]*\).*/\1/p' "$work/output" | grep . || echo 1)"
