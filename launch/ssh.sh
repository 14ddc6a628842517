#!/usr/bin/env bash
# usage: launch/ssh.sh HOSTFILE [doctor] ARGS...
# Runs `jaxtrain train ARGS...` on the hosts of HOSTFILE ([user@]host [slots=N]), in this folder and with this Python,
# which every host must have at the same paths. Several hosts each run one process a GPU, or as many as their slots.
# With JAXTRAIN_MIN_HOSTS=N it goes on without the hosts that fail JAXTRAIN_HOST_CHECK or do not answer, down to N.
# Reads JAXTRAIN_SSH, JAXTRAIN_PYTHON, JAXTRAIN_PORT, JAXTRAIN_RESTARTS and JAXTRAIN_GRACE_S: see docs/clusters.md.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=supervise.sh
source "$(dirname "${BASH_SOURCE[0]}")/supervise.sh"

case ${1:-} in
    -h | --help) sed -n '2,6s/^# //p' "$0"; exit 0 ;;
    "") fail "give a file of hosts, as in: launch/ssh.sh hosts.txt --mesh dp=-1,tp=8 --out runs/first" ;;
esac
hostfile=$1
shift
[[ -r $hostfile && ! -d $hostfile ]] || fail "the host file $hostfile cannot be read. It lists one host a line."
choose_program "$@"
read -ra ssh <<<"${JAXTRAIN_SSH:-ssh}"
ssh+=(-T -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=15)

listed=()
line_number=0 counts_are_given=""
# The `tr` leaves the ASCII of a file saved with a byte-order mark, with CRLF or as UTF-16.
while IFS= read -r line || [[ -n $line ]]; do
    line_number=$((line_number + 1))
    read -r host rest <<<"${line%%#*}"
    [[ -n $host ]] || continue
    [[ $host =~ ^[[:alnum:]_][[:alnum:]_.@:-]*$ && $rest =~ ^(slots=([1-9][0-9]{0,2}))?$ ]] ||
        fail "$hostfile, line $line_number: expected one host, such as node1, me@10.0.0.5 or node1 slots=8."
    slots=${BASH_REMATCH[2]}
    if [[ -n $slots ]] || among "$host" "${listed[@]}"; then counts_are_given=yes; fi
    for ((slot = 0; slot < ${slots:-1}; slot++)); do listed+=("$host"); done
done < <(LC_ALL=C tr -d '\000\357\273\277\376\377' <"$hostfile" | LC_ALL=C sed 's/\r$//' | LC_ALL=C tr '\r' '\n')
((${#listed[@]})) || fail "$hostfile names no host. It lists one host a line."

# Of the first host that answers. The processes refuse hosts that differ.
count_gpus() {
    local host
    for host in "${listed[@]}"; do
        "${ssh[@]}" "$host" 'nvidia-smi -L 2>/dev/null | grep -c ^GPU; true' </dev/null 2>/dev/null | tail -n 1 && return
    done
}

# One process that drives all of a host's GPUs has been seen to hang while it sets up its collectives.
if ((${#listed[@]} > 1)) && [[ -z $counts_are_given && ${JAX_PLATFORMS:-} != cpu && ! " $* " =~ \ --platform[\ =]cpu\  ]]; then
    gpus=$(count_gpus) || true
    if [[ $gpus =~ ^[1-9][0-9]*$ ]]; then
        mapfile -t listed < <(printf '%s\n' "${listed[@]}" | awk -v n="$gpus" '{ for (i = 0; i < n; i++) print }')
    fi
fi
hosts=("${listed[@]}") count=${#listed[@]}
mapfile -t known < <(printf '%s\n' "${listed[@]}" | awk '!seen[$0]++')

# The file may use an alias from ~/.ssh/config. And a host may know its own name as loopback, so another looks it up.
choose_coordinator() {
    local first seen=""
    first=$("${ssh[@]}" -G "${hosts[0]}" | sed -n 's/^hostname //p') || fail "${ssh[0]} cannot look up ${hosts[0]}."
    if [[ ${hosts[-1]#*@} != "${hosts[0]#*@}" ]]; then
        read -r seen _ < <("${ssh[@]}" "${hosts[-1]}" "$(quoted getent ahosts "$first")" </dev/null 2>/dev/null) || true
    fi
    if [[ $seen =~ ^[[:xdigit:].:]+$ ]]; then first=$seen; fi
    if [[ $first == *:* ]]; then first="[$first]"; fi
    coordinator=${JAXTRAIN_COORDINATOR:-$first:${JAXTRAIN_PORT:-29500}}
}

# Only tuning is passed on. A key or token would show in every host's process list.
passed_on=(JAXTRAIN_ANNOUNCE_SAVES=yes)
for name in $(compgen -e); do
    case $name in
        JAX_* | XLA_* | NCCL_* | JAXTRAIN_CACHE | PYTHONPATH | HF_HOME | WANDB_MODE) passed_on+=("$name=${!name}") ;;
        AWS_ENDPOINT_URL | AWS_REGION | AWS_PROFILE) passed_on+=("$name=${!name}") ;;
    esac
done

# ssh forwards no signal, so each host reads their names from its input. When that ends, the launcher is gone:
# the process is asked to save and stop, and is killed if it has not within five minutes.
# shellcheck disable=SC2016
remote='cd "$1" || exit 2; shift; env "$@" </dev/null & pid=$!; exec 3<&0;
{ while read -r name; do kill -s "$name" $pid; kill -s CONT $pid; done; kill -s TERM $pid;
for _ in {1..1500}; do sleep 0.2; done; kill -s KILL $pid; } <&3 >/dev/null 2>&1 & relay=$!;
wait $pid; status=$?; kill $relay; exit $status'

quoted() {
    local word escaped="'\\''"
    for word in "$@"; do printf "'%s' " "${word//\'/$escaped}"; done
}

# Asks the given hosts all at once, and prints those that can enter the working folder and pass the user's check.
answering() {
    local host command
    # shellcheck disable=SC2016
    command=$(quoted bash -c 'cd "$1" && eval "$2"' jaxtrain "$PWD" "${JAXTRAIN_HOST_CHECK:-true}")
    for host in "$@"; do
        { timeout 30 "${ssh[@]}" "$host" "$command" </dev/null >/dev/null 2>&1 && echo "$host"; } &
    done
    wait
}

# Restarts would be used up within two minutes of a link going down.
before_start() {
    local until=$((SECONDS + 90 * grace)) waited=0
    while ((failures && SECONDS < until)) && (($(answering "${known[@]}" | wc -l) < ${#known[@]})); do
        if [[ -n $stop_asked ]]; then exit 143; fi
        ((waited++)) || say "a host does not answer. Waiting up to $((90 * grace)) s for it."
        sleep $((waited < 10 ? waited : 10)) || true
    done
}

inputs=()

start_rank() {
    local rank=$1 host=${hosts[$1]} local_rank=0 local_count=0 other input
    if ((rank == 0)); then close_inputs; choose_coordinator; fi
    for other in "${!hosts[@]}"; do
        [[ ${hosts[other]#*@} == "${host#*@}" ]] || continue
        local_count=$((local_count + 1)) local_rank=$((local_rank + (other < rank)))
    done
    local place=(
        JAXTRAIN_COORDINATOR="$coordinator" JAXTRAIN_PROCESSES="$count" JAXTRAIN_RANK="$rank"
        JAXTRAIN_LOCAL_PROCESSES="$local_count" JAXTRAIN_LOCAL_RANK="$local_rank"
    )
    local command
    command=$(quoted bash -c "${remote//$'\n'/ }" jaxtrain "$PWD" "${passed_on[@]}" "${place[@]}" "${program[@]}")
    rm -f "$scratch/$rank"
    mkfifo "$scratch/$rank"
    exec {input}<>"$scratch/$rank"
    inputs[rank]=$input
    # Only the launcher keeps the pipes open for writing, so its death ends every host's input.
    { { exec <"$scratch/$rank"; close_inputs; exec "${ssh[@]}" "$host" "$command"; } & } \
        2> >(close_inputs; label_lines "rank $rank on $host")
}

close_inputs() {
    local input
    for input in "${inputs[@]}"; do exec {input}>&-; done
    inputs=()
}

signal_rank() { echo "$2" >&"${inputs[$1]}"; }

# shellcheck source-path=SCRIPTDIR source=membership.sh
if [[ -n ${JAXTRAIN_MIN_HOSTS:-} ]]; then source "$(dirname "${BASH_SOURCE[0]}")/membership.sh"; fi
supervise
