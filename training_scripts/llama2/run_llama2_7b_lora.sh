#!/usr/bin/env bash
# Llama-2-7b with LoRA on every block, and its embeddings and norms training too.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../launcher.sh"

model=meta-llama/Llama-2-7b-hf
zero_stage=3
flags=(
    --per_device_train_batch_size 4 --learning_rate 9.65e-6 --num_train_epochs 4
    --lora_dim 128 --no-only_optimize_lora --gradient_checkpointing
)
launch all_gpus "$@"
