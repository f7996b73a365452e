#!/usr/bin/env bash
# All of Llama-2-7b, on this machine's GPUs.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../launcher.sh"

model=meta-llama/Llama-2-7b-hf
zero_stage=3
flags=(
    --per_device_train_batch_size 4 --learning_rate 9.65e-6 --num_train_epochs 4
    --gradient_checkpointing
)
launch all_gpus "$@"
