# shellcheck shell=bash
# Shared by the programs that scripts/test-hosts runs in the virtual machine.

install_files() {
    cp -r /share/files/. /
    # The checkout may be under /root, and a rootless engine's user runs the tests too.
    chmod a+x /root
}

# load_image [PREFIX...]: gives the engine its `berth-sandbox`. The prefix runs `docker` as another user.
load_image() {
    if [[ -n $EMULATED ]]; then
        "$@" docker import --change 'ENV PATH=/usr/local/bin:/usr/bin:/bin' - berth-sandbox <"$(small_image)"
    else
        "$@" docker load </share/image.tar
    fi >/dev/null
}

small_image() {
    mkdir -p /tmp/extra/usr/bin
    ln -sf python3 /tmp/extra/usr/bin/python
    tar --append --file /opt/small.tar --directory /tmp/extra ./usr/bin/python
    echo /opt/small.tar
}

await() {
    local deadline=$((SECONDS + 300))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" && exit 1; }
        sleep 1
    done
}
