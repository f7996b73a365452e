#!/usr/bin/env bash
# All of BLOOM-1b1 on Chinese data, on this machine's GPUs.
# Arguments: [output folder] [ZeRO stage] [flags of main.py]. launcher.sh lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/../launcher.sh"

model=bigscience/bloom-1b1
data=(wangrui6/Zhihu-KOL Cohere/miracl-zh-queries-22-12 Hello-SimpleAI/HC3-Chinese mkqa-Chinese)
zero_stage=2
flags=(
    --per_device_train_batch_size 8 --learning_rate 9.65e-6 --num_train_epochs 16
    --data_split 10,0,0
)
launch all_gpus "$@"
