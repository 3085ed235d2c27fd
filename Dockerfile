# NVIDIA's base, with apex:  docker build -t uniter .
# A plain base, for GPUs:    docker build -t uniter-gpu --build-arg BASE_IMAGE=python:3.11-slim-bookworm .
# A plain base, for CPUs:    the same, with --build-arg DEVICE=cpu
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:25.11-py3
# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
ARG DEVICE=gpu

WORKDIR /opt/uniter
# The slow steps come first, so that a change to the code does not rebuild Horovod.
COPY scripts/docker/install_system.sh scripts/docker/install_torch.sh scripts/docker/
RUN scripts/docker/install_system.sh && scripts/docker/install_torch.sh "${DEVICE}"

COPY scripts/install_horovod.sh scripts/
COPY scripts/docker/keep_torch.sh scripts/docker/
RUN if [ "${DEVICE}" = gpu ]; then export HOROVOD_GPU_OPERATIONS=NCCL; fi \
    && UNITER_CACHE=/tmp/horovod PIP_NO_CACHE_DIR=1 scripts/docker/keep_torch.sh scripts/install_horovod.sh \
    && rm -rf /tmp/horovod

COPY . .
RUN scripts/docker/install_package.sh && uniter doctor

# Under a read-only root, compiled kernels still need a place that they can be loaded from.
VOLUME /tmp
CMD ["uniter", "--help"]
