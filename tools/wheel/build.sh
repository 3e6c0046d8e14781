#!/bin/sh
# Leaves the source package and a manylinux wheel in dist/.
#   PYTHON       the Python that the wheel is for
#   CXX          a compiler to use in place of conda-forge's. The wheel's tag follows it.
#   WHEEL_TORCH  the minor versions of torch to serve, as "2.15 2.16"
#   WHEEL_DIR    where the tools and torch's headers are kept
set -eu
cd "$(dirname "$0")/../.."

work=${WHEEL_DIR:-$PWD/build/wheel}
python=${PYTHON:-python3}
tools=$work/tools-$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

create() {
    prefix=$1
    shift
    [ -d "$prefix/lib" ] ||
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

platform=auto
if [ -z "${CXX:-}" ] && [ -n "$conda" ] && [ "$(uname -m)" = x86_64 ]; then
    # As old a system as torch's own wheels ask for: glibc 2.28, and the C++ library of GCC 7.
    platform=manylinux_2_28_x86_64
    create "$work/compiler" gxx_impl_linux-64=12 sysroot_linux-64=2.28
    create "$work/old-libstdcxx" --no-deps libstdcxx-ng=7
    CXX=$work/compiler/bin/x86_64-conda-linux-gnu-g++
    # The few functions that the old library lacks are copied in from the new one, as the compiler
    # of the manylinux images does.
    mkdir -p "$work/link"
    echo "INPUT(\"$work/old-libstdcxx/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\")" \
        >"$work/link/libstdc++.so"
    # Its own settings would write this machine's folders into the libraries.
    "$CXX" -dumpspecs >"$work/link/specs"
    export CXX="'$CXX' '-specs=$work/link/specs' '-L$work/link' -Wl,--exclude-libs,ALL"
elif [ -z "${CXX:-}" ]; then
    echo "wheel: using this system's compiler, so older systems cannot install the wheel" >&2
fi

[ -d "$tools" ] || "$python" -m venv "$tools"
"$tools/bin/pip" install --quiet -r requirements/wheel.txt
PATH=$tools/bin:$PATH

rm -rf "$work/out"
python tools/wheel/prebuild.py "$work/out/libraries" "$work"
# The wheel is made from the source package, which proves that one whole.
TORCHBLAME_PREBUILT=$work/out/libraries python -m build --quiet --outdir "$work/out"
# torch has loaded its two libraries by the time the bridge needs them.
auditwheel repair --plat $platform --only-plat --exclude libc10.so --exclude libtorch_cpu.so \
    --wheel-dir dist "$work"/out/*.whl
cp "$work"/out/*.tar.gz dist/
