#!/bin/sh
# Usage: [CXX=aarch64-linux-gnu-g++] [CXXFLAGS=...] build_runtime.sh FOLDER
# Builds the runtime of packages with nothing but a C++20 compiler, and installs it in the folder.
set -eu
mkdir -p "${1:?name the folder to install in}/lib"
prefix=$(cd "$1" && pwd)
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT
cd "$(dirname "$0")/../csrc"
compile="${CXX:-c++} -std=c++20 -O2 -DNDEBUG -fPIC -fvisibility=hidden -pthread ${CXXFLAGS:--s}"

for source in base/memory.cpp observe/metrics.cpp plan/split.cpp executor/*.cpp package/*.cpp; do
  [ "$source" = executor/openmp.cpp ] ||
    $compile -I. -Ipackage/install/include -isystem ../third_party/pocketfft \
      -c "$source" -o "$objects/$(echo "$source" | tr / _).o"
done
$compile -shared -Wl,-soname,liblazuli.so,--gc-sections,--version-script=package/exports.map \
  "$objects"/*.o -ldl -o "$prefix/lib/liblazuli.so"
cp -R package/install/. "$prefix"
mkdir -p "$prefix/lib/pkgconfig"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' ../pyproject.toml)
sed "s/@VERSION@/$version/" package/lazuli.pc.in >"$prefix/lib/pkgconfig/lazuli.pc"
