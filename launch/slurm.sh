#!/usr/bin/env bash
# One process a GPU:   sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sh [doctor] ARGS...
# One process a node:  add --ntasks-per-node=1
# On what is left:     sbatch --nodes=3-4 --gpus-per-node=8 launch/slurm.sh --mesh auto ARGS...
# Five minutes before the time limit the job saves and requeues itself; `--signal=B:USR1@900` gives it fifteen.
# Reads JAXTRAIN_PYTHON, JAXTRAIN_RESTARTS, JAXTRAIN_REQUEUES and JAXTRAIN_GRACE_S: see docs/clusters.md.
#SBATCH --job-name=jaxtrain
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Only srun is told the number of tasks. To ask sbatch for it would hold a range of nodes to its lower end.
set -euo pipefail
# Slurm runs a copy of this file from its spool folder, so it can source nothing beside it.

say() { echo "slurm.sh: $*" >&2; }
[[ -n ${SLURM_JOB_ID:-} ]] || { say "submit this script with sbatch, as its first lines show."; exit 2; }

restarts=${JAXTRAIN_RESTARTS:-3} requeues=${JAXTRAIN_REQUEUES:-100} grace=${JAXTRAIN_GRACE_S:-20}
for number in "$restarts" "$requeues" "$grace"; do
    [[ $number =~ ^(0|[1-9][0-9]{0,8})$ ]] && continue
    say "JAXTRAIN_RESTARTS, JAXTRAIN_REQUEUES and JAXTRAIN_GRACE_S are whole numbers, not '$number'."
    exit 2
done
python=${JAXTRAIN_PYTHON:-}
if [[ -z $python ]]; then
    if [[ -x .venv/bin/python ]]; then python=$PWD/.venv/bin/python; else python=python3; fi
fi
if [[ ${1:-} == doctor ]]; then restarts=0; else set -- train "$@"; fi
export JAXTRAIN_ANNOUNCE_SAVES=yes
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
mkfifo "$scratch/errors"

# A running job cannot ask Slurm for its range, so this file keeps its largest allocation across requeues.
record=slurm-$SLURM_JOB_ID.nodes nodes=${SLURM_JOB_NUM_NODES:-1} most=1 largest=""
if ((${SLURM_RESTART_COUNT:-0})) && [[ -r $record ]]; then read -r most largest <"$record" || true; fi
if ((nodes > 1 && nodes >= most)) && [[ $1 == train ]]; then
    echo "$nodes $SLURM_JOB_NODELIST" >"$record" || say "without $record, a lost node is not taken back."
elif ((nodes < most)); then
    say "going on with $nodes of $most nodes."
fi

# One process that drives all of a node's GPUs has been seen to hang while it sets up its collectives.
tasks=()
if ((nodes > 1 && ${SLURM_GPUS_ON_NODE:-0} > 1)) && [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]] &&
    [[ ${JAX_PLATFORMS:-} != cpu && ! " $* " =~ \ --platform[\ =]cpu\  ]]; then
    tasks=(--ntasks=$((nodes * SLURM_GPUS_ON_NODE)) --ntasks-per-node="$SLURM_GPUS_ON_NODE")
fi

# The first node may know its own name as loopback, so the second looks it up.
if ((nodes > 1)); then
    read -r first < <(scontrol show hostnames) || true
    read -r seen _ < <(timeout 60 srun --nodes=1 --ntasks=1 --relative=1 getent ahosts "$first") || true
    if [[ ${seen:-} =~ ^[[:xdigit:].:]+$ ]]; then export JAXTRAIN_FIRST_NODE=$seen; fi
fi

may_requeue() { ((${SLURM_RESTART_COUNT:-0} < requeues)); }

# A requeue gives up the allocation, so it is worth it only while no other job waits for one.
can_grow() {
    ((nodes < most)) && may_requeue &&
        grep -qx idle <(sinfo --noheader --Node --nodes="$largest" --format=%T) &&
        ! grep -qxE 'Resources|Priority' <(squeue --states=PENDING --partition="$SLURM_JOB_PARTITION" --format=%r)
}

# Before 24.05, Slurm takes a job that exits within its grace time to have ended.
is_preempted() { [[ $(squeue --noheader --job="$SLURM_JOB_ID" --Format=State,PreemptTime) =~ ^RUNNING\ +[0-9] ]]; }

note_saves() {
    trap '' TERM USR1
    local line
    while IFS= read -r line || [[ -n $line ]]; do
        if [[ $line =~ jaxtrain-saved-step\ [0-9]+$ ]]; then : >"$scratch/saved"; else printf '%s\n' "$line" >&2 || true; fi
    done
}

step="" reason="" cancelled="" failures=0
# srun passes USR1 on to every task.
stop_to_requeue() { reason=$1; kill -s USR1 "$step" 2>/dev/null || true; }
trap 'stop_to_requeue "the time limit is near"' USR1
trap 'cancelled=yes' TERM

took_note_of_a_save() { [[ -e $scratch/saved ]] && rm "$scratch/saved" && failures=0; }

# Leaves the exit status in `status`.
run_once() {
    note_saves <"$scratch/errors" &
    local reader=$!
    # When one task fails, the rest get `grace` seconds to print their stacks before srun kills them.
    srun "${tasks[@]}" --label --kill-on-bad-exit=0 --wait=$((grace > 0 ? grace : 1)) \
        --cpu-bind="${SLURM_CPU_BIND:-none}" "$python" -m jaxtrain "$@" 2>"$scratch/errors" &
    step=$!
    while kill -0 "$step" 2>/dev/null; do
        sleep 0.2 || true
        if took_note_of_a_save && [[ -z $reason ]] && can_grow; then stop_to_requeue "a lost node is back"; fi
    done
    wait "$step" && status=0 || status=$?
    step=""
    wait "$reader" || true
    took_note_of_a_save || true
}

while true; do
    run_once "$@"
    # Finished, bad input or diverged.
    if ((status == 0 || status == 2 || status == 3)); then rm -f "$record"; exit "$status"; fi
    if [[ $1 == train ]] && is_preempted; then
        reason="the job is preempted" cancelled=""
    # Slurm takes minutes to find that a node is dead, and until then every restart would fail at once.
    elif [[ $1 == train && -z $reason$cancelled ]] && ! timeout 60 srun true; then
        reason="a node does not answer"
    fi
    if [[ -n $cancelled ]]; then exit "$status"; fi
    if [[ -n $reason ]]; then
        may_requeue || { say "$reason, and the job has used its $requeues requeues (JAXTRAIN_REQUEUES)."; exit "$status"; }
        say "$reason: requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID"
        exit
    fi
    # Stopped by a signal, and saved.
    if ((status == 130 || status == 143)); then exit "$status"; fi
    if ((++failures > restarts)); then
        say "status $status; giving up after $restarts restarts (JAXTRAIN_RESTARTS)."
        exit "$status"
    fi
    say "status $status; restart $failures of $restarts, from the last checkpoint."
done
