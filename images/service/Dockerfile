# The service image. Build it with `berth image build service`, which adds itself to the context.
ARG BASE=debian:trixie-slim
FROM $BASE

COPY install-packages.sh minimal-packages.txt /tmp/recipe/
COPY berth /usr/local/bin/berth
# Running the binary finds a C library that is too old now, not at the first start.
RUN berth --help >/dev/null \
    && sh /tmp/recipe/install-packages.sh /tmp/recipe/minimal-packages.txt \
    && install --directory --mode=700 /var/lib/berth \
    && rm -r /tmp/recipe

# It stays root, the one user who can open the Docker socket on every host.
ENTRYPOINT ["berth"]
CMD ["serve", "--data-dir", "/var/lib/berth", "--listen", "0.0.0.0:7420"]
