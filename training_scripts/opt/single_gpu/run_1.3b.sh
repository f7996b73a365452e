#!/usr/bin/env bash
# OPT-1.3b with LoRA on rm-static, on one GPU.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../../launcher.sh"

model=facebook/opt-1.3b
data=(Dahoas/rm-static)
zero_stage=0
flags=(
    --per_device_train_batch_size 16 --learning_rate 1e-3 --num_train_epochs 1
    --gradient_accumulation_steps 8 --lora_dim 128 --enable_tensorboard
)
launch one_gpu "$@"
