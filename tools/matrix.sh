#!/bin/sh
# Runs the core tests on both recorders, on each pair of Python and torch. Needs micromamba, mamba
# or conda. Arguments go to pytest in place of the core tests.
#   MATRIX        the pairs, as "python:torch ..."
#   MATRIX_DIR    where the environments are kept
#   MATRIX_CLANG  a second compiler to build the observer with, if it is installed
set -eu
cd "$(dirname "$0")/.."

pairs=${MATRIX:-3.12:2.4 3.13:2.14 3.14:2.10}
folder=${MATRIX_DIR:-$PWD/.venv-matrix}
clang=${MATRIX_CLANG:-clang++}
if [ $# -eq 0 ]; then
    set -- tests/record/observers/test_lines.py tests/record/observers/test_autograd.py tests/record/observers/test_python_time.py \
        tests/record/observers/test_torchscript.py tests/record/memory/test_memory.py \
        tests/record/pulse/test_whole_run.py tests/record/pulse/test_heartbeat.py \
        tests/record/launch/test_launcher.py::test_a_child_process_that_trains_is_recorded \
        tests/record/workers/test_workers.py::test_workers_do_nothing_between_windows_and_may_be_killed
fi

create() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "matrix: install micromamba or conda, which have the CPU builds of torch" >&2
        exit 2
    }
    "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
        "python=$2" "pytorch=$3.*=cpu*" numpy pip
}

# The observer is built as a user's would be, except that a warning fails the build.
export TORCHBLAME_CXXFLAGS=-Werror
failed=
for pair in $pairs; do
    version=${pair%:*}
    prefix=$folder/py$(echo "$version" | tr -d .)
    python=$prefix/bin/python
    echo "== Python $version, torch ${pair#*:}"
    [ -x "$python" ] || create "$prefix" "$version" "${pair#*:}"
    "$python" -m pip install --quiet --editable . pytest hypothesis coverage "torch==${pair#*:}.*"

    if command -v "$clang" >/dev/null; then
        CXX=$clang TORCHBLAME_CACHE=$prefix/clang-cache "$python" -m torchblame doctor |
            grep "recorder *native" || failed="$failed $pair(clang)"
    fi
    "$python" -m pytest --quiet "$@" || failed="$failed $pair"
done

[ -z "$failed" ] || { echo "matrix: failed on$failed" >&2; exit 1; }
echo "matrix: passed on $pairs"
