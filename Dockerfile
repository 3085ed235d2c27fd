# GPU: docker build -t uniter .
# CPU: docker build -t uniter-cpu --build-arg BASE_IMAGE=python:3.11-bookworm --build-arg DEVICE=cpu .
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:25.11-py3
# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
ARG DEVICE=gpu

WORKDIR /opt/uniter
# The slow steps come first, so that a change to the code does not rebuild Horovod.
COPY scripts/install_horovod.sh scripts/
COPY scripts/docker scripts/docker
RUN scripts/docker/install_system.sh && scripts/docker/install_base.sh "${DEVICE}"

COPY . .
RUN scripts/docker/install_package.sh && uniter doctor

CMD ["uniter", "--help"]
