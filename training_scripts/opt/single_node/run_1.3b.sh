#!/usr/bin/env bash
# All of OPT-1.3b, on this machine's GPUs.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../../launcher.sh"

model=facebook/opt-1.3b
zero_stage=2
flags=(
    --per_device_train_batch_size 8 --learning_rate 9.65e-6 --num_train_epochs 16
    --enable_tensorboard
)
launch all_gpus "$@"
