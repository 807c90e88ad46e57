#!/bin/sh
# Installs those of the given Debian packages that are missing, and says so first.
set -eu

if ! command -v dpkg-query >/dev/null; then
  echo "This system has no apt, so make sure that it has the equivalents of: $*"
  exit 0
fi

missing=""
for package in "$@"; do
  dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing system packages:$missing"
sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
