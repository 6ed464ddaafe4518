# A training image: BASE, with meshcoord and its examples. From the repository's root:
#   docker build -f deploy/docker/training.Dockerfile -t localhost/meshcoord-training:dev .
# To start from an image that you train with already, add --build-arg BASE=IMAGE.

ARG BASE=python:3.13-slim

FROM $BASE AS build
USER root
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM $BASE
USER root
# What examples/trainer.py needs. The releases that BASE has are kept.
ARG PACKAGES="torch transformers accelerate"
COPY --from=build /wheels /tmp/wheels
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir /tmp/wheels/*.whl $PACKAGES

# Have the word `torchrun` mean meshrun, for tools that have it built in, as Kubeflow's SDK does.
# In a folder of its own, it outlasts a later `pip install torch`.
RUN mkdir -p /opt/meshcoord/bin && ln -s "$(command -v meshrun)" /opt/meshcoord/bin/torchrun
ENV PATH=/opt/meshcoord/bin:$PATH

WORKDIR /workspace
COPY examples examples
