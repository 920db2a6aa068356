#!/bin/sh
# usage: environment.sh FOLDER [LIBRARY]
#
# Makes a virtual environment with the tests' packages, ruff and mypy, unless FOLDER has it. With
# LIBRARY, a build of the extension module, it also gets this checkout's package, as links.
set -eu
tests=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
exec 9>"$folder/lock"
flock 9

if ! cmp -s "$tests/requirements.txt" "$folder/requirements.txt"; then
    python3 -m venv "$folder"
    # Several times as quick as pip.
    "$folder/bin/pip" install --quiet --disable-pip-version-check uv==0.14.0
    "$folder/bin/uv" pip install --quiet --python "$folder/bin/python" -r "$tests/requirements.txt"
    cp "$tests/requirements.txt" "$folder"
fi

if [ $# = 2 ]; then
    package=$(echo "$folder"/lib/python3*/site-packages)/ringleader
    mkdir -p "$package"
    find "$package" -xtype l -delete
    ln -sf "$tests"/../ringleader/*.py* "$tests/../ringleader/py.typed" "$package"
    ln -sf "$2" "$package/_native.abi3.so"
fi
