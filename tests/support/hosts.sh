#!/bin/sh
# usage: hosts.sh COUNT [sshd] [slurm] -- COMMAND...
#
# Runs COMMAND at 10.9.0.100, on a switch with the hosts h1, h2 and so on at 10.9.0.1, 10.9.0.2 and
# so on. All of it is in namespaces that end with COMMAND. It needs root, and exits with 77 if
# something is missing.
#
# sshd: `ssh h1` logs in. Port 23 wants a password, and port 24 prints before it runs the command.
# slurm: each host is a node with two CPUs and two GPUs, which are only device files.
set -eu
PATH=$PATH:/usr/sbin:/sbin

if [ "${HOSTS_FOLDER:-}" = "" ]; then
    for word in "$@"; do
        case $word in
        sshd) command -v sshd && command -v ssh || exit 77 ;;
        slurm) command -v slurmctld && command -v slurmd && command -v srun && command -v munged || exit 77 ;;
        --) break ;;
        esac >/dev/null
    done
    [ "$(id -u)" = 0 ] && unshare -nmupf --mount-proc ip link add name probe type veth 2>/dev/null || exit 77
    HOSTS_FOLDER=/run/hosts exec unshare -nmupf --mount-proc --kill-child "$0" "$@"
fi

hosts=$(seq "$1")
shift
mount -t tmpfs none /run
dir=$HOSTS_FOLDER
mkdir "$dir" "$dir/bin"
export XDG_CACHE_HOME="$dir/cache"
hostname leader
printf '127.0.0.1 localhost\n10.9.0.100 leader\n' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts

ip link set lo up
ip link add switch type bridge
ip address add 10.9.0.100/24 dev switch
ip link set switch up
for n in $hosts; do
    echo "10.9.0.$n h$n" >>"$dir/hosts"
    ip netns add "h$n"
    ip link add "port$n" type veth peer name eth0 netns "h$n"
    ip link set "port$n" master switch up
    printf 'address add 10.9.0.%s/24 dev eth0\nlink set eth0 up\nlink set lo up\n' "$n" | ip -n "h$n" -batch -
done

# `ip netns exec` would hide the cgroups, which slurmd looks for.
on_each_host() {
    for n in $hosts; do
        nsenter --net="/run/netns/h$n" unshare -u sh -ec 'hostname "$0"; exec "$@"' "h$n" "$@"
    done
}

start_sshd() {
    mkdir /run/sshd "$dir/home"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/host"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/user"
    echo 'Authorised users only' >"$dir/banner"
    cat >"$dir/sshd_config" <<END
Port 22
Port 23
Port 24
HostKey $dir/host
AuthorizedKeysFile $dir/user.pub
PidFile none
StrictModes no
UsePAM no
PermitRootLogin yes
SetEnv HOME=$dir/home
Match LocalPort 23
    PubkeyAuthentication no
Match LocalPort 24
    Banner $dir/banner
    ForceCommand printf 'Welcome\\nwith no newline'; eval "\$SSH_ORIGINAL_COMMAND"
END
    cat >"$dir/ssh_config" <<END
IdentityFile $dir/user
UserKnownHostsFile $dir/known_hosts
KexAlgorithms curve25519-sha256
Host hidden*
    HostName 127.0.0.1
    ProxyJump h1
END
    echo "* $(cat "$dir/host.pub")" >"$dir/known_hosts"
    printf '#!/bin/sh\nexec %s -F %s "$@"\n' "$(command -v ssh)" "$dir/ssh_config" >"$dir/bin/ssh"
    chmod +x "$dir/bin/ssh"
    PATH=$dir/bin:$PATH
    on_each_host "$(command -v sshd)" -f "$dir/sshd_config"
}

start_slurm() {
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    munged -f --key-file="$dir/munge.key" --socket="$dir/munge" --pid-file="$dir/munge.pid" \
        --log-file="$dir/munge.log" --seed-file="$dir/munge.seed"
    export SLURM_CONF="$dir/slurm.conf"
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=leader
SlurmUser=root
AuthInfo=socket=$dir/munge
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=h[1-${hosts##*[!0-9]}] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
    mknod "$dir/gpu0" c 1 3
    mknod "$dir/gpu1" c 1 5
    echo "Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
    slurmctld
    on_each_host slurmd
}

while [ "$1" != -- ]; do
    "start_$1"
    shift
done
shift
# This shell stays, to reap orphans.
"$@"
