#!/usr/bin/env bash
# OPT-6.7b with LoRA, on one GPU.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../../launcher.sh"

model=facebook/opt-6.7b
zero_stage=0
flags=(
    --per_device_train_batch_size 8 --learning_rate 1e-3 --num_train_epochs 16
    --gradient_accumulation_steps 16 --lora_dim 128 --gradient_checkpointing
)
launch one_gpu "$@"
