# The default sandbox image. Build it with `berth image build sandbox`; the context is images/.
ARG BASE=debian:trixie-slim
FROM $BASE

COPY install-packages.sh install-wheels.sh sandbox/packages.txt sandbox/requirements.txt sandbox/configure.sh /tmp/recipe/
RUN sh /tmp/recipe/install-packages.sh /tmp/recipe/packages.txt \
    && sh /tmp/recipe/install-wheels.sh /tmp/recipe/requirements.txt \
    && sh /tmp/recipe/configure.sh \
    && rm -r /tmp/recipe

ENV LANG=C.UTF-8 \
    PATH=/home/sandbox/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
