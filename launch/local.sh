#!/usr/bin/env bash
# usage: launch/local.sh N [doctor] ARGS...
# Runs `jaxtrain train ARGS...` as N processes on this machine, which talk over loopback only.
# With JAXTRAIN_HOSTS, JAXTRAIN_HOST_RANK and JAXTRAIN_COORDINATOR, they are this machine's share of a larger job.
# Reads JAXTRAIN_PYTHON, JAXTRAIN_PORT, JAXTRAIN_RESTARTS and JAXTRAIN_GRACE_S: see docs/clusters.md.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=supervise.sh
source "$(dirname "${BASH_SOURCE[0]}")/supervise.sh"

case ${1:-} in
    -h | --help) sed -n '2,5s/^# //p' "$0"; exit 0 ;;
    "") fail "give the number of processes, as in: launch/local.sh 2 --mesh dp=4 --out runs/first" ;;
esac
count=$1
shift
require_number "the number of processes" "$count" 1
choose_program "$@"
hosts=${JAXTRAIN_HOSTS:-1} host_rank=${JAXTRAIN_HOST_RANK:-0} coordinator=""
require_number JAXTRAIN_HOSTS "$hosts" 1
if ((hosts > 1)); then
    require_number JAXTRAIN_HOST_RANK "${JAXTRAIN_HOST_RANK:-}" 0
    coordinator=${JAXTRAIN_COORDINATOR:-}
    [[ -n $coordinator ]] || fail "JAXTRAIN_HOSTS needs JAXTRAIN_COORDINATOR: the first host and a port, such as node1:29500."
    restarts=0 # Only what started all the hosts can start them again together.
else
    export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
fi

free_port() {
    "${program[0]}" -S -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start_rank() {
    if (($1 == 0 && hosts == 1)); then
        coordinator=127.0.0.1:${JAXTRAIN_PORT:-$(free_port)} || fail "${program[0]} does not run. Set JAXTRAIN_PYTHON."
    fi
    local rank=$((host_rank * count + $1))
    local place=(
        JAXTRAIN_COORDINATOR="$coordinator" JAXTRAIN_PROCESSES=$((hosts * count)) JAXTRAIN_RANK="$rank"
        JAXTRAIN_LOCAL_PROCESSES="$count" JAXTRAIN_LOCAL_RANK="$1"
    )
    { env "${place[@]}" "${program[@]}" & } 2> >(label_lines "rank $rank")
}

signal_rank() {
    kill -s "$2" "${pids[$1]}"
    kill -s CONT "${pids[$1]}" # A frozen process acts on a signal only once it runs.
}

supervise
