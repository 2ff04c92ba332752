#!/bin/sh
# Write a Debian root filesystem with the given packages to a tar file, from this host's own
# package sources. It stands in for the public base where no registry answers. If there is a
# requirements.txt beside this script, the Python libraries in that are installed too.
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

# pip runs in the new system, with this host's names, certificates and settings lent to it.
RECIPE=$(dirname "$0")
export RECIPE
# shellcheck disable=SC2016 # The hook's own shell expands these.
install_wheels='[ -f "$RECIPE/requirements.txt" ] || exit 0
    set -e
    cp "$RECIPE/requirements.txt" "$RECIPE/install-wheels.sh" "$1/tmp"
    cp "${REQUESTS_CA_BUNDLE:-${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}}" "$1/tmp/ca.pem"
    cp /etc/hosts "$1/etc/hosts"
    for settings in /etc/pip.conf "$HOME/.pip/pip.conf" "$HOME/.config/pip/pip.conf" "${PIP_CONFIG_FILE-}"; do
        [ ! -f "$settings" ] || cp "$settings" "$1/tmp/pip.conf"
    done
    PIP_CONFIG_FILE=/tmp/pip.conf PIP_CERT=/tmp/ca.pem REQUESTS_CA_BUNDLE=/tmp/ca.pem PIP_FIND_LINKS= \
        TMPDIR=/tmp PATH=/usr/sbin:/usr/bin chroot "$1" sh /tmp/install-wheels.sh /tmp/requirements.txt
    rm -rf "$1/etc/hosts" "$1"/tmp/*'

# Nothing is mounted, so that a build which is cut short leaves only plain files to remove.
exec mmdebstrap --verbose --variant=apt --skip=chroot/mount --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook="$install_wheels" \
    --customize-hook="$forget_host" \
    --customize-hook="$public_sources" \
    "$suite" "$tar_file" "$sources"
