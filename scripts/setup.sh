# shellcheck shell=bash
# Shared by the other scripts: checks for Rust and Docker, and installs what else is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
tools=$target/tools
PATH=$PATH:$HOME/.cargo/bin

fail() {
    echo "error: $*" >&2
    exit 1
}

# need COMMAND PACKAGE: installs the Debian package unless the command is there.
need() {
    command -v "$1" >/dev/null && return
    command -v apt-get >/dev/null || fail "$1 is missing; install your distribution's $2"
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing $2" >&2
    if [[ -z ${lists_are_fresh-} ]]; then
        # One unreachable source must not stop packages that come from another.
        "${as_root[@]}" apt-get update -qq >&2 || true
        lists_are_fresh=1
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$2" >/dev/null
}

need_rust() {
    command -v cargo >/dev/null || fail "Rust is missing; install 1.95 or later from https://rustup.rs"
    need cc build-essential
}

need_docker() {
    docker version >/dev/null 2>&1 ||
        fail "Docker does not answer; install and start it, and check that this user may run 'docker version'"
    # It makes the images where no registry answers, which only a Debian host can do.
    if grep -qx 'ID=debian' /etc/os-release; then
        need mmdebstrap mmdebstrap
    fi
}

# Makes $python: an environment with the Python client, and the tools that check and test it.
need_python() {
    need python3 python3
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "the checks need Python 3.11 or later as python3, since Deep Agents does"
    python=$target/python
    local wanted=("$root"/sdk/python/{requirements-dev.txt,pyproject.toml})
    if ! cat "${wanted[@]}" | cmp -s - "$python/installed"; then
        python3 -c 'import ensurepip' 2>/dev/null || need python3-venv python3-venv
        python3 -m venv --clear "$python"
        "$python/bin/pip" install --quiet --requirement "${wanted[0]}" --editable "$root/sdk/python"
        cat "${wanted[@]}" >"$python/installed"
    fi
}

# need_conda NAME COMMAND PACKAGE...: installs conda-forge's packages in $tools/NAME.
need_conda() {
    [[ -x $tools/$1/bin/$2 ]] && return
    local installer
    installer=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "the tests take $1 from conda-forge; install micromamba: https://mamba.readthedocs.io"
    echo "Installing $1" >&2
    "$installer" create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "${@:3}" >&2
}

# await WHAT COMMAND...: repeats the command until it succeeds, for up to three minutes.
await() {
    local deadline=$((SECONDS + 180))
    until "${@:2}" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "gave up waiting for $1"
        sleep 0.2
    done
}

# stop_process PID_FILE MARK SIGNAL: only while that pid still has the mark in its command line.
stop_process() {
    local pid
    pid=$(cat "$1" 2>/dev/null) || return 0
    while grep -qsF "$2" "/proc/$pid/cmdline"; do
        kill "-$3" "$pid" 2>/dev/null || true
        sleep 0.05
    done
}

# check COMMAND...: a failure is named at the end, by report_checks.
failed=()
check() { "$@" || failed+=("$*"); }
report_checks() { ((${#failed[@]} == 0)) || fail "these failed:$(printf '\n  %s' "${failed[@]}")"; }

postgres_program() { find /usr/lib/postgresql -name "$1" 2>/dev/null | sort -V | tail -1; }

need_stores() {
    [[ -n $(postgres_program initdb || true) ]] || need initdb postgresql
    need curl curl
    need python3 python3
    need_conda seaweedfs weed seaweedfs=4.18
}

# An image with no libc can use only the static build.
# The programs that the conformance suite lends to its sandboxes, to see that real clients reach their servers.
need_clients() {
    [[ -n $(postgres_program initdb || true) ]] || need initdb postgresql
    need_python
    [[ -d $target/test-libraries/aiohttp ]] ||
        "$python/bin/pip" install --quiet --disable-pip-version-check --target "$target/test-libraries" aiohttp
}

need_busybox() {
    if [[ ! -x /bin/busybox ]] || ldd /bin/busybox >/dev/null 2>&1; then
        need busybox-static busybox-static
    fi
}

need_root() {
    ((EUID == 0)) || fail "$1 needs root; run: sudo env \"PATH=\$PATH\" \"RUSTUP_HOME=\$HOME/.rustup\" $0"
}

# debian_13 VARIANT PACKAGES TARGET [OPTION...]: makes a Debian 13 system from this host's own mirror.
debian_13() {
    need mmdebstrap mmdebstrap
    local sources=/etc/apt/sources.list.d/debian.sources mirror
    [[ -f $sources ]] || sources=/etc/apt/sources.list
    mirror=$(awk '/^(URIs:|deb) / { for (i = 2; i <= NF; i++) if ($i ~ /:\/\//) { print $i; exit } }' "$sources")
    mmdebstrap --quiet --variant="$1" --include="$2" --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
        "${@:4}" trixie "$3" "deb $mirror trixie main"
}

# need_unpacked NAME PACKAGES: unpacks Debian 13's packages in $tools/NAME, and installs nothing.
need_unpacked() {
    [[ -d $tools/$1 ]] && return
    echo "Unpacking $1" >&2
    mkdir -p "$tools"
    rm -rf --one-file-system "${tools:?}/$1.partial"
    debian_13 extract "$2" "$tools/$1.partial"
    mv "$tools/$1.partial" "$tools/$1"
}
