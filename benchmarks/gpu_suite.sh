#!/usr/bin/env bash
# Everything that needs a GPU, offline and within half an hour:
#
#   bash benchmarks/gpu_suite.sh [tests] [fp16] [bf16] [small_card] [benchmark] [shared] [unshared] [small_steps]
#                                [experts] [int8] [long]
#
#   tests       the CUDA tests
#   fp16, bf16  run_1.3b.sh on OPT-1.3b's shape, for an epoch of rm-static's size
#   small_card  three steps of the same under --memory_limit_gb 7
#   benchmark   benchmarks.compare on that shape
#   shared      the same on Qwen3-1.7B's shape, rank 16, with a long system prompt and 32 examples a step
#   unshared    that shape on chat data that shares nothing
#   small_steps that shape and data at 16 examples a step
#   experts     benchmarks.compare on a mixture of 64 experts with 8 active, rank 16
#   int8        --load_in_8bit on OPT-1.3b's shape, beside bf16 and TRL with bitsandbytes' 8 bits
#   long        QLoRA of Llama-3.1-8B's shape on an example of 80,000 tokens, under --memory_limit_gb 15.2
#
# With no stage named, all run. A stage that fails or overruns does not stop the next.
#
#   PYTHON           the interpreter
#   RESULTS          gets each stage's log and figures as it ends (benchmark_results/gpu)
#   WORK             keeps the generated model and data (benchmark_results/work)
#   SUITE_SECONDS    the time for all stages, shared in proportion to their weights (1750)
#   SHAPE            tiny, 125m or 1.3b (1.3b)
#   TEST_FLAGS, RECIPE_FLAGS, BENCHMARK_FLAGS   more flags for pytest, main.py and benchmarks.compare
set -u

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/training_scripts/launcher.sh"
PYTHON=$(find_python)
export PYTHON PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
results=${RESULTS:-benchmark_results/gpu}
work=${WORK:-benchmark_results/work}
shape=${SHAPE:-1.3b}
read -ra test_flags <<<"${TEST_FLAGS:-}"
read -ra recipe_flags <<<"${RECIPE_FLAGS:-}"
read -ra benchmark_flags <<<"${BENCHMARK_FLAGS:-}"

declare -A weights=([tests]=120 [fp16]=100 [bf16]=85 [small_card]=45 [benchmark]=180
    [shared]=220 [unshared]=220 [small_steps]=200 [experts]=160 [int8]=150 [long]=240)
all_stages=(tests fp16 bf16 small_card benchmark shared unshared small_steps experts int8 long)
stages=("$@")
((${#stages[@]})) || stages=("${all_stages[@]}")
weight_left=0
for stage in "${stages[@]}"; do
    if [[ -z ${weights[$stage]:-} ]]; then
        echo "There is no stage '$stage'. The stages are: ${all_stages[*]}." >&2
        exit 2
    fi
    ((weight_left += weights[$stage]))
done

limited() {
    timeout --kill-after 5 "$seconds" "$@"
}

cuda_tests() {
    limited "$PYTHON" -m pytest "$root/tests" -m cuda -q --tb=short "$@" "${test_flags[@]}"
}

recipe() {
    local output=$work/output status
    wait "$workload" || return
    rm -rf "$output"
    MODEL=$work/model-$shape DATA=$work/epoch-$shape limited \
        bash "$root/training_scripts/opt/single_gpu/run_1.3b.sh" "$output" 0 \
        --data_output_path "$work/tokens" "$@" "${recipe_flags[@]}"
    status=$?
    mkdir -p "$results/$stage"
    find "$output" -maxdepth 1 \( -name summary.json -o -name metrics.jsonl \) -exec cp {} "$results/$stage" \;
    rm -rf "$output"
    return $status
}

# The slowest peers come last, where the deadline costs least.
compare() {
    wait "$workload" && limited "$PYTHON" -m benchmarks.compare --work "$work" --results "$results/$stage" \
        --deadline $((seconds > 10 ? seconds - 8 : 1)) --repeats 1 --tune_allocator "$@" "${benchmark_flags[@]}"
}

compare_on_qwen() {
    compare --shape qwen3-1.7b --train lora_only --lora_dim 16 --contenders product trl "$@"
}

run_stage() {
    case $stage in
        tests)
            # The test that fills the card must have it to itself.
            cuda_tests -k full_card && cuda_tests -k 'not full_card' -n 8
            ;;
        fp16 | bf16) recipe --dtype "$stage" ;;
        small_card) recipe --memory_limit_gb 7 --max_steps 3 --max_eval_examples 64 ;;
        benchmark)
            compare --shape "$shape" --contenders product padded trl --trl b32+grouped+tight b64+varlen+compile+liger
            ;;
        shared)
            compare_on_qwen --lengths system_prompt --examples_per_step 32 --warmup_steps 20 --steps 30 \
                --product_flags=--cuda_graphs --product_flags= --trl b32+varlen+liger b32+varlen+compile+liger
            ;;
        unshared) compare_on_qwen --lengths replies --trl b64+varlen+liger b64+varlen+compile+liger ;;
        small_steps)
            compare_on_qwen --lengths replies --examples_per_step 16 --warmup_steps 30 --steps 40 \
                --product_flags=--cuda_graphs --product_flags= --trl b16+varlen+liger b16+varlen+compile+liger
            ;;
        experts)
            compare --shape moe-3.5b --train lora_only --lora_dim 16 --contenders product trl \
                --trl b64+varlen b32+grouped+tight
            ;;
        int8)
            compare --shape "$shape" --contenders product trl --trl b64+varlen+int8 \
                --product_flags=--load_in_8bit --product_flags=
            ;;
        long)
            compare --shape llama-8b --lengths book --train lora_only --lora_dim 32 --examples_per_step 1 \
                --warmup_steps 1 --steps 1 --eval_examples 1 --contenders product \
                --product_flags='--load_in_4bit --memory_limit_gb 15.2 --save_adapter_only'
            ;;
    esac
}

mkdir -p "$results" "$work"
if [[ ${stages[*]} != tests ]]; then
    # On the CPU, and so beside the tests.
    "$PYTHON" -m benchmarks.workload "$work" --shape "$shape" >"$results/workload.log" 2>&1 &
    workload=$!
fi

failed=0
for stage in "${stages[@]}"; do
    # Time that a stage leaves unused goes to the later ones.
    seconds=$(((${SUITE_SECONDS:-1750} - SECONDS) * weights[$stage] / weight_left))
    ((seconds > 0)) || seconds=1
    ((weight_left -= weights[$stage]))
    started=$SECONDS
    run_stage >"$results/$stage.log" 2>&1
    status=$?
    case $status in
        0) outcome=passed ;;
        124) outcome="ran out of time" ;;
        *) outcome="failed with status $status" ;;
    esac
    ((status == 0)) || failed=1
    tail -n 15 "$results/$stage.log"
    echo "== $stage $outcome after $((SECONDS - started)) s of $seconds" | tee -a "$results/stages.txt"
done
exit $failed
