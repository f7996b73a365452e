#!/usr/bin/env bash
# Installs what single tests need into folders inside the active environment, whose torch they share.
set -euo pipefail

install() {
    local folder
    folder=$(python -c 'import sys; print(sys.prefix)')/$1
    shift
    if [[ ! -f $folder/installed || $(<"$folder/installed") != "$*" ]]; then
        echo "Installing $* into $folder."
        rm -rf "$folder" "$folder.partial"
        python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --target "$folder.partial" "$@"
        echo "$*" >"$folder.partial/installed"
        mv "$folder.partial" "$folder"
    fi
}

# Saved models are loaded with it. `requests` is the one dependency that transformers 5 does not share, and
# datasets brings that.
install transformers-4.57 transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1
