#!/usr/bin/env bash
# Runs the native observer's tests with the observer built under AddressSanitizer.
set -euo pipefail
cd "$(dirname "$0")/.."

export CXX=g++ TORCHBLAME_CXXFLAGS="-fsanitize=address -fno-omit-frame-pointer -g1 -O1"
export TORCHBLAME_TEST_RECORDERS=native
# Built but not loaded: only a process under the sanitizer can load it.
.venv/bin/python -c "from torchblame.record.observers.native.build import built_libraries; built_libraries()"

# libstdc++ must be loaded with the sanitizer, or it cannot intercept C++ exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
# Python does not free everything at exit.
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:abort_on_error=1 PYTHONMALLOC=malloc
.venv/bin/python -m pytest -n 2 --dist loadfile \
    tests/record/observers/test_stress.py tests/record/observers/test_torchscript.py tests/record/observers/test_python_time.py \
    tests/record/pulse/test_whole_run.py "$@"
