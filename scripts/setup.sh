# Sourced by the demo and the tests. `set_up FILE` makes .venv satisfy that requirements file, and activates it.
#
#   PYTHON  the interpreter from which a new .venv is made (default: python3)

checkout=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
least_python=$(<"$checkout/.python-version")

give_up() {
    echo "$1" >&2
    exit 2
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < tuple(map(int, sys.argv[1].split("."))))' "$least_python"
}

make_venv() {
    local python=${PYTHON:-python3}
    is_recent "$python" ||
        give_up "Python $least_python or later is needed, and '$python' is not that. Set PYTHON to one that is."
    "$python" -m venv "$1" ||
        give_up "$1 could not be made. On Debian or Ubuntu, install the package python$least_python-venv."
}

set_up() {
    local venv=$checkout/.venv wanted
    local stamp=$venv/installed-$1
    [[ ! -x $venv/bin/python ]] || is_recent "$venv/bin/python" ||
        give_up "$venv has a Python older than $least_python. Delete that folder, and run this again."
    # All of them, since one includes another.
    wanted=$(cat "$checkout"/requirements*.txt)
    if [[ ! -x $venv/bin/python || ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "Installing $1 into $venv. The first time, this downloads several GB."
        "$venv/bin/python" -m pip --version >/dev/null 2>&1 || make_venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -r "$checkout/$1" ||
            give_up "pip could not install $1; its reason is above. Running this again goes on from there."
        printf '%s\n' "$wanted" >"$stamp"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
