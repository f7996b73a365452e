#!/usr/bin/env bash
# Two models' answers side by side. PYTHON names the interpreter, as for the recipes.
source "$(dirname "${BASH_SOURCE[0]}")/../training_scripts/launcher.sh"

python=$(find_python)
command -v "$python" >/dev/null || refuse "There is no $python. Set PYTHON to an interpreter."
if [[ ${1:-} == -* ]]; then
    exec "$python" "$checkout/prompt_eval.py" "$@"
fi
(($# >= 2)) && [[ $2 != -* ]] || refuse "Usage: bash $0 BASELINE FINE_TUNED [flags of prompt_eval.py]"
exec "$python" "$checkout/prompt_eval.py" \
    --model_name_or_path_baseline "$1" --model_name_or_path_finetune "$2" "${@:3}"
