# shellcheck shell=bash disable=SC2154
# Sourced by local.sh and ssh.sh: watches a job's processes, and starts them all again when one fails.
# The caller sets `count`, and defines `start_rank RANK`, which leaves one process in the background, and
# `signal_rank RANK SIGNAL`.

restarts=${JAXTRAIN_RESTARTS:-3}
grace=${JAXTRAIN_GRACE_S:-20}
pids=()
stop_asked="" regrouping="" failures=0
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export JAXTRAIN_ANNOUNCE_SAVES=yes

say() { echo "${0##*/}: $*" >&2; }
fail() { echo "error: $*" >&2; exit 2; }

# usage: among WORD WORDS...
among() { [[ " ${*:2} " == *" $1 "* ]]; }

require_number() {
    [[ $2 =~ ^(0|[1-9][0-9]{0,8})$ && $2 -ge $3 ]] || fail "$1 must be a whole number from $3 up, not '$2'."
}

# Sets `program` to the command line of one process.
# shellcheck disable=SC2034
choose_program() {
    local python=${JAXTRAIN_PYTHON:-} checkout
    checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    if [[ -z $python && -x $checkout/.venv/bin/python ]]; then python=$checkout/.venv/bin/python; fi
    python=${python:-$(command -v python3 || true)}
    [[ -n $python ]] || fail "there is no python3 on PATH. Set JAXTRAIN_PYTHON to the one that has jaxtrain."
    if [[ ${1:-} == doctor ]]; then
        program=("$python" -m jaxtrain "$@")
        restarts=0
    else
        program=("$python" -m jaxtrain train "$@")
    fi
}

# Outlives Ctrl-C, so that a process which is saving can still write.
label_lines() {
    trap '' INT TERM HUP
    local line
    while IFS= read -r line || [[ -n $line ]]; do
        if [[ $line =~ jaxtrain-saved-step\ [0-9]+$ ]]; then
            touch "$scratch/saved" 2>/dev/null || true
        else
            printf '[%s] %s\n' "$1" "$line" >&2 || true
        fi
    done
}

# Bad input, divergence and a stop by signal: starting again would not help, or is not wanted.
is_final() { [[ $1 =~ ^(2|3|130|143)$ ]]; }

# Hooks, for a launcher whose hosts come and go. `after_save` is told whether the job is `running` or `ending`.
before_start() { :; }
after_save() { :; }
ends_the_job() { is_final "$1"; }

# A job that saves makes progress, so its restarts are counted anew.
note_save() {
    [[ -e $scratch/saved ]] || return 0
    rm "$scratch/saved"
    failures=0
    if [[ -n $stop_asked$regrouping$deadline ]]; then after_save ending; else after_save running; fi
}

signal_all() {
    local rank
    for rank in "${!pids[@]}"; do signal_rank "$rank" "$1" 2>/dev/null || true; done
}

# Runs every rank once, and leaves the job's exit status in `status`.
run_once() {
    local rank code deadline="" stage=0
    status=0 regrouping=""
    rm -f "$scratch/saved"
    for ((rank = 0; rank < count; rank++)); do
        start_rank "$rank"
        pids[rank]=$!
    done
    if [[ -n $stop_asked ]]; then signal_all TERM; fi
    while ((${#pids[@]})); do
        sleep 0.1 || true
        for rank in "${!pids[@]}"; do
            if kill -0 "${pids[rank]}" 2>/dev/null; then continue; fi
            wait "${pids[rank]}" && code=0 || code=$?
            unset "pids[rank]"
            if ((code)) && ! is_final "$code"; then say "rank $rank ended with status $code."; fi
            if ((status == 0)) || { is_final "$code" && ! is_final "$status"; }; then status=$code; fi
            deadline=${deadline:-$((SECONDS + grace))}
        done
        note_save
        if [[ -n $deadline ]] && ((${#pids[@]} && SECONDS >= deadline)); then
            say "ending the ranks that still run: ${!pids[*]}."
            case $stage in
                0) if is_final "$status"; then signal_all TERM; else signal_all ABRT; fi ;; # ABRT prints their stacks.
                1) signal_all KILL ;;
                *) kill -KILL "${pids[@]}" 2>/dev/null || true ;;
            esac
            stage=$((stage + 1)) deadline=$((SECONDS + 5))
        fi
    done
}

supervise() {
    require_number JAXTRAIN_RESTARTS "$restarts" 0
    require_number JAXTRAIN_GRACE_S "$grace" 0
    trap 'stop_asked=yes; signal_all TERM' INT TERM HUP
    while true; do
        before_start
        run_once
        if ((status == 0)) || ends_the_job "$status" || [[ -n $stop_asked ]]; then exit "$status"; fi
        if [[ -n $regrouping ]]; then continue; fi
        if ((++failures > restarts)); then
            if ((restarts)); then say "giving up after $restarts restarts (JAXTRAIN_RESTARTS)."; fi
            exit "$status"
        fi
        say "restart $failures of $restarts, from the last checkpoint."
    done
}
