# The agent image. Build it with `berth image build agent`, which adds itself to the context.
ARG BASE=debian:trixie-slim
FROM $BASE

COPY install-packages.sh minimal-packages.txt /tmp/recipe/
COPY berth /usr/local/bin/berth
# Running the binary finds a C library that is too old now, not at the first start.
RUN berth --help >/dev/null \
    && sh /tmp/recipe/install-packages.sh /tmp/recipe/minimal-packages.txt \
    && useradd --uid 10001 --user-group --create-home agent \
    && rm -r /tmp/recipe

# A number, so that Kubernetes can tell that it is not root.
USER 10001
ENTRYPOINT ["berth"]
