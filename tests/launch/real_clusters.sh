#!/usr/bin/env bash
# usage: sudo tests/launch/real_clusters.sh [PYTEST ARGS, such as -k slurm]
# Runs the launch scripts under a real Slurm, sshd, mpirun and torchrun. On Debian they need:
#   apt-get install slurmctld slurmd slurm-client munge openssh-server openssh-client openmpi-bin iproute2
# The daemons get a temporary config and namespaces of their own: they reach no network outside, the machine's own
# Slurm and sshd are not touched, and every process ends with this script.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [[ -z ${JAXTRAIN_OWN_NAMESPACES:-} ]]; then
    JAXTRAIN_OWN_NAMESPACES=yes exec unshare --net --uts --mount --pid --mount-proc --kill-child \
        tests/launch/real_clusters.sh "$@"
fi

ip link set lo up
# getaddrinfo finds no IPv4 network until there is an address beside 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname testbed
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
printf '127.0.0.1 localhost node1 node2 node3 node4\n127.0.0.2 testbed\n' >/run/hosts
mount --bind /run/hosts /etc/hosts

# No `exec`: as process 1, this shell reaps the daemons' orphans.
"${JAXTRAIN_PYTHON:-.venv/bin/python}" -m pytest tests/launch/real_{clusters,network}.py -v "$@"
exit
