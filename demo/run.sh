#!/usr/bin/env bash
# Sets up .venv, teaches a small pretrained model to turn café orders into JSON, and shows its answers
# before and after. Arguments go to main.py.
#
#   MODEL   a Hub name or folder (default: distilbert/distilgpt2)
#   OUTPUT  where the data and the result go (default: demo/output in the checkout)
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
set_up requirements.txt
model=${MODEL:-distilbert/distilgpt2}
output=${OUTPUT:-$checkout/demo/output}

python "$checkout/demo/make_data.py" "$output"
python "$checkout/main.py" --config "$checkout/demo/settings.yaml" --model_name_or_path "$model" \
    --data_path "$output/data" --output_dir "$output/model" --overwrite_output_dir "$@"
echo
python "$checkout/prompt_eval.py" --model_name_or_path_baseline "$model" \
    --model_name_or_path_finetune "$output/model" --prompts "$output/prompts.txt" --max_new_tokens 24
