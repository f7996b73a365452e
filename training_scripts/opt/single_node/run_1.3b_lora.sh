#!/usr/bin/env bash
# OPT-1.3b with only its adapters training, on this machine's GPUs.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../../launcher.sh"

model=facebook/opt-1.3b
zero_stage=0
flags=(
    --per_device_train_batch_size 8 --learning_rate 5e-4 --num_train_epochs 16
    --lora_dim 128 --only_optimize_lora --weight_decay 0.1
)
launch all_gpus "$@"
