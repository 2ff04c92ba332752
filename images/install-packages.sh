#!/bin/sh
# Install the packages in a list. A base from bootstrap.sh has them all, and needs no network.
set -eu

packages=$(sed 's/#.*//' "${1:?usage: install-packages.sh LIST}")
if ! command -v apt-get >/dev/null; then
    echo "The base image has no apt-get: choose one made from Debian or Ubuntu." >&2
    exit 1
fi

for package in $packages; do
    if [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
        apt-get update
        # shellcheck disable=SC2086 # One argument per package.
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages
        apt-get clean
        rm -rf /var/lib/apt/lists/*
        break
    fi
done
