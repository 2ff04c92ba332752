#!/bin/sh
# Write a Debian root filesystem with the given packages to a tar file, from this host's own
# package sources. It stands in for the public base where no registry answers.
set -eu

tar_file=${1:?usage: bootstrap.sh TAR_FILE PACKAGE...}
shift
packages=$*
# shellcheck source=/dev/null
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
sources=/etc/apt/sources.list.d/debian.sources
[ -f "$sources" ] || sources=/etc/apt/sources.list

# Through the environment, because mmdebstrap saves apt options in the image.
eval "$(apt-config shell http_proxy Acquire::http::Proxy https_proxy Acquire::https::Proxy)"
export http_proxy https_proxy

# mmdebstrap copies these from the host, and a mirror's address can hold a password.
forget_host="cd \"\$1\" && rm -f etc/apt/sources.list etc/apt/sources.list.d/* etc/hostname etc/resolv.conf"
public_sources="printf '%s\n' \
    'deb http://deb.debian.org/debian $suite main' \
    'deb http://deb.debian.org/debian $suite-updates main' \
    'deb http://deb.debian.org/debian-security $suite-security main' >\"\$1/etc/apt/sources.list\""

# Nothing is mounted, so that a build which is cut short leaves only plain files to remove.
exec mmdebstrap --verbose --variant=apt --skip=chroot/mount --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook="$forget_host" \
    --customize-hook="$public_sources" \
    "$suite" "$tar_file" "$sources"
