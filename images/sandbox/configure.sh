#!/bin/sh
# Suit Debian to a sandbox: uid 1000, a read-only root, an empty home and no display.
set -eu

# Some bases give uid 1000 to a user of their own.
if taken=$(getent passwd 1000); then userdel "${taken%%:*}"; fi
if taken=$(getent group 1000); then groupdel "${taken%%:*}"; fi
groupadd --gid 1000 sandbox
useradd --comment sandbox --uid 1000 --gid 1000 --no-create-home --home-dir /home/sandbox --shell /bin/bash sandbox
install --directory --owner=sandbox --group=sandbox /home/sandbox /workspace

# Every shell loads the locale, and from an archive that takes one file in place of twelve.
localedef --add-to-archive /usr/lib/locale/C.utf8

# The guest runs scripts in this one, which has no libraries to load.
mkdir -p /usr/libexec/berth
ln "$(command -v bash-static)" /usr/libexec/berth/bash

# A login shell resets PATH.
cat >/etc/profile.d/local-bin.sh <<'END'
PATH="$HOME/.local/bin:$PATH"
END

# PEP 668 guards files that the sandbox user cannot write anyway, so pip turns to ~/.local.
# `user = true` would say so outright, but it breaks pip in a venv.
cat >/etc/pip.conf <<'END'
[global]
break-system-packages = true
disable-pip-version-check = true
END

# Matplotlib takes each glyph from the first family that has it. Changing its built-in defaults
# keeps the fallback after `rcdefaults()` and beside a user's own matplotlibrc.
defaults=$(echo /usr/local/lib/python3*/dist-packages/matplotlib/mpl-data/matplotlibrc)
sed -i 's/^#font\.family:.*/#font.family: sans-serif, WenQuanYi Micro Hei/' "$defaults"
grep -q WenQuanYi "$defaults"
