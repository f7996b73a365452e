# Sourced by every recipe, which sets `model`, `zero_stage`, `flags` and perhaps `data`, then calls `launch`.
#
#   bash RECIPE [output folder] [ZeRO stage] [flags of main.py, which override the recipe's]
#
#   MODEL     a Hub name or folder, in place of the recipe's model
#   DATA      a Hub name, folder or file, or several with spaces between, in place of the recipe's data
#   PYTHON    the interpreter (default: the active environment's, else the checkout's .venv, else python3)
#   RANKS     multi-GPU recipes: how many processes to start here (default: one per visible GPU, or one)
#   HOSTFILE  multi-GPU recipes: DeepSpeed's list of nodes (the multi-node recipe's default: /job/hostfile)

checkout=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
data=(
    Dahoas/rm-static Dahoas/full-hh-rlhf Dahoas/synthetic-instruct-gptj-pairwise
    yitingxie/rlhf-reward-datasets
)

refuse() {
    echo "$1" >&2
    exit 2
}

find_python() {
    if [[ -n ${PYTHON:-} ]]; then
        echo "$PYTHON"
    # Conda activates "base" by itself, so that one is no sign of a choice.
    elif [[ -z ${VIRTUAL_ENV:-} && ${CONDA_DEFAULT_ENV:-base} == base && -x $checkout/.venv/bin/python ]]; then
        echo "$checkout/.venv/bin/python"
    else
        echo python3
    fi
}

free_port() {
    "$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# Prints the output folder of these flags, once its training.log is known to be ours.
claim_log() {
    "$python" -c 'import sys
sys.path.insert(0, sys.argv.pop(1))
sys.path = [entry for entry in sys.path if entry]
from utils.output.recipe_log import main
main()' "$checkout" "$@"
}

# Sets `starter` to the words between the interpreter and the flags. One rank needs no launcher, and no port.
choose_starter() {
    local reach=$1 hostfile=${HOSTFILE:-} ranks=${RANKS:-}
    starter=("$checkout/main.py")
    if [[ $reach == one_gpu ]]; then
        [[ -z ${CUDA_VISIBLE_DEVICES:-} ]] || export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*}
        return
    fi
    [[ $reach == all_nodes && -z $hostfile && -f /job/hostfile ]] && hostfile=/job/hostfile
    if [[ -n $hostfile ]]; then
        [[ -f $hostfile ]] || refuse "HOSTFILE is $hostfile, which is not a file."
        starter=(-m deepspeed.launcher.runner --hostfile "$hostfile" --master_port "$(free_port)" "${starter[@]}")
        return
    fi
    if [[ -z $ranks ]]; then
        # If torch cannot be imported, main.py is the one to say so.
        ranks=$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))' 2>/dev/null) || ranks=1
    fi
    [[ $ranks =~ ^[1-9][0-9]*$ ]] || refuse "RANKS is '$ranks', which is not a count."
    ((ranks == 1)) || starter=("$checkout/step1_sft/__main__.py" --num_gpus "$ranks")
}

# DeepSpeed's launcher would give the ranks only 30 seconds to save, so on this node they are told directly.
stop_run() {
    [[ $2 == *"/step1_sft/__main__.py --num_gpus "* ]] && pkill -TERM -P "$1" 2>/dev/null && return
    kill -TERM "$1" 2>/dev/null
}

# Runs a command, showing its output and appending it to the log, and returns the command's status.
run_logged() {
    local log=$1 copier child status
    shift
    local words=$*
    [[ -t 1 ]] && export STEP1_PROGRESS_TTY=1
    # tee outlasts an interrupt, so that the run's last words are kept.
    exec 3> >(trap '' INT TERM && exec tee -a -- "$log")
    copier=$!
    # In the background, so that signals reach the traps at once; there bash would have it ignore Ctrl-C.
    (trap - INT QUIT && PYTHONUNBUFFERED=1 exec "$@") >&3 2>&1 3>&- &
    child=$!
    trap 'stop_run $child "$words"' TERM
    trap : INT # the terminal sends it to the run as well
    # A wait that a trap interrupts can lose the status and hang, so wait only once the run has ended.
    while kill -0 $child; do sleep 0.1; done 2>/dev/null
    wait $child 2>/dev/null
    status=$?
    # 247 is how DeepSpeed's launcher reports a rank's SIGKILL.
    if ((status == 137 || status == 247)); then
        cat >&3 <<END
The run was killed (SIGKILL). Most likely the kernel ran out of host memory; 'dmesg' would show it.
Free some memory, or use fewer ranks, no --offload or a smaller model. On a CPU, lower --memory_limit_gb.
END
    fi
    exec 3>&-
    wait $copier 2>/dev/null
    return $status
}

# launch one_gpu|all_gpus|all_nodes [the recipe's arguments]
launch() {
    local reach=$1 output=output python starter
    shift
    if (($#)) && [[ $1 != -* ]]; then
        output=${1:-$output}
        shift
        if (($#)) && [[ $1 != -* ]]; then
            zero_stage=${1:-$zero_stage}
            shift
        fi
    fi
    python=$(find_python)
    command -v "$python" >/dev/null || refuse "There is no $python. Set PYTHON to an interpreter."
    [[ ${1:-} == --help || ${1:-} == -h ]] && exec "$python" "$checkout/main.py" --help
    if [[ -e ${DATA:-} ]]; then
        data=("$DATA")
    elif [[ -n ${DATA:-} ]]; then
        read -ra data <<<"$DATA"
    fi
    choose_starter "$reach"
    local ours=(
        --model_name_or_path "${MODEL:-$model}" --data_path "${data[@]}" --max_seq_len 512
        --zero_stage "$zero_stage" --output_dir "$output" "${flags[@]}"
    )
    # The log and the curves go to the folder that main.py will use, however the flags spell it.
    output=$(claim_log "${ours[@]}" "$@")
    case $? in
    0) run_logged "$output/training.log" "$python" "${starter[@]}" "${ours[@]}" --tensorboard_path="$output" "$@" ;;
    2) exit 2 ;;
    *) run_logged /dev/null "$python" "${starter[@]}" "${ours[@]}" "$@" ;; # main.py says what is wrong
    esac
}
