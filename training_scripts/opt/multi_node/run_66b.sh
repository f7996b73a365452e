#!/usr/bin/env bash
# OPT-66b with LoRA, on the nodes in HOSTFILE.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../../launcher.sh"

model=facebook/opt-66b
zero_stage=3
flags=(
    --per_device_train_batch_size 4 --learning_rate 1e-4 --num_train_epochs 2
    --lora_dim 128 --gradient_checkpointing --weight_decay 0.1
)
launch all_nodes "$@"
