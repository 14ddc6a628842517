# shellcheck shell=bash disable=SC2034,SC2154
# Sourced by ssh.sh under JAXTRAIN_MIN_HOSTS: leaves out the hosts that do not answer, and takes them back when they do.
# It replaces the hooks of supervise.sh, and keeps `hosts` to those of the `listed` ones that take part.

fewest=$JAXTRAIN_MIN_HOSTS
require_number JAXTRAIN_MIN_HOSTS "$fewest" 1
((fewest <= ${#known[@]})) ||
    fail "JAXTRAIN_MIN_HOSTS is $fewest, but $hostfile names only ${#known[@]}. JAXTRAIN_MIN_HOSTS=${#known[@]} would work."
[[ -z ${JAXTRAIN_COORDINATOR:-} ]] ||
    fail "JAXTRAIN_COORDINATOR names a host that JAXTRAIN_MIN_HOSTS may leave out. Unset it; JAXTRAIN_PORT sets the port."
passed_on+=(JAXTRAIN_FEWEST_PROCESSES=$((${#listed[@]} * fewest / ${#known[@]})))

members=() absent=()
# Those that have come back, until the job has saved with them.
on_trial=()
has_saved=""

# Fills `members` and `absent`. A host that spoilt its trial stays out, if the job can do without it.
call_the_roll() {
    local host up spoilt=()
    mapfile -t up < <(answering "${known[@]}")
    if ((${#up[@]} - ${#on_trial[@]} >= fewest)); then spoilt=("${on_trial[@]}"); fi
    members=() absent=()
    for host in "${known[@]}"; do
        if among "$host" "${up[@]}" && ! among "$host" "${spoilt[@]}"; then members+=("$host"); else absent+=("$host"); fi
    done
}

before_start() {
    local host before=("${members[@]}") waited=0 until=$((SECONDS + 3 * grace))
    if ((${status:-0} == 2 && ${#on_trial[@]} == 0)); then
        say "this command has worked before, so it is tried again in $((3 * grace)) s."
        while ((SECONDS < until)) && [[ -z $stop_asked ]]; do sleep 1 || true; done
    fi
    while call_the_roll && ((${#members[@]} < fewest)); do
        if [[ -n $stop_asked ]]; then exit 143; fi
        local cause="no answer from ${absent[*]}, which leaves fewer than JAXTRAIN_MIN_HOSTS=$fewest"
        ((${#before[@]})) || fail "$cause. Each must let ssh in without a password, have $PWD and pass JAXTRAIN_HOST_CHECK."
        ((waited++)) || say "$cause. Waiting for them."
        sleep $((waited < 10 ? waited : 10)) || true
    done
    hosts=() on_trial=()
    for host in "${listed[@]}"; do
        if among "$host" "${members[@]}"; then hosts+=("$host"); fi
    done
    for host in "${members[@]}"; do
        if ((${#before[@]})) && ! among "$host" "${before[@]}"; then on_trial+=("$host"); fi
    done
    count=${#hosts[@]}
    say "starting on ${#members[@]} of ${#known[@]} hosts${absent[*]:+, without ${absent[*]}}."
}

after_save() {
    local back
    on_trial=() has_saved=yes
    if [[ $1 != running ]] || ((${#absent[@]} == 0)); then return; fi
    back=$(answering "${absent[@]}")
    [[ -n $back ]] || return 0
    say "${back//$'\n'/ } answers again: saving, to start again with it."
    regrouping=yes
    signal_all TERM
}

ends_the_job() {
    case $1 in
        # A host that shuts down sends its process SIGTERM.
        143) false ;;
        # A host that came back may be unfit, and one that died holds the folder's lock until its file server notices.
        2) [[ -z $has_saved${on_trial[*]} ]] ;;
        *) is_final "$1" ;;
    esac
}
