#!/usr/bin/env bash
# Installs transformers 4.57 in a folder inside the active environment, whose torch it shares.
# tests/output/test_older_transformers.py loads saved models with it.
set -euo pipefail
packages=(transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1)
folder=$(python -c 'import sys; print(sys.prefix)')/transformers-4.57
if [[ ! -f $folder/installed || $(<"$folder/installed") != "${packages[*]}" ]]; then
    echo "Installing ${packages[*]} into $folder."
    rm -rf "$folder" "$folder.partial"
    # `requests` is the one dependency that transformers 5 does not share; datasets brings it.
    python -m pip install --quiet --disable-pip-version-check --no-deps --target "$folder.partial" "${packages[@]}"
    echo "${packages[*]}" >"$folder.partial/installed"
    mv "$folder.partial" "$folder"
fi
