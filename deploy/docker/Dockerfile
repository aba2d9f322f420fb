# Three images, built from the repository's root:
#   docker build --file deploy/docker/Dockerfile --target slim|cpu|cuda --tag baton:0.1.0-TARGET .
ARG BASE=python:3.11-slim

FROM ${BASE} AS wheel
ARG PIP_INDEX_URL
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM ${BASE} AS runtime
ARG PIP_INDEX_URL
# As process 1, Baton would ignore a SIGTERM that came while it was still loading.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --home-dir /tmp baton && install --directory --owner baton --group baton /cache
COPY constraints.txt /etc/pip-constraints.txt
ENV PIP_CONSTRAINT=/etc/pip-constraints.txt PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
ENTRYPOINT ["tini", "--", "baton"]


# The router and the gateway, without torch.
FROM runtime AS slim
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[router,gateway]"
USER 10001:10001


# Every command, with a torch that has none of CUDA's libraries.
FROM runtime AS cpu
ARG TORCH_INDEX
ARG EXTRAS=all
RUN --mount=source=deploy,target=/deploy /deploy/install-torch "$PIP_CONSTRAINT" "${TORCH_INDEX:-cpu}"
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[$EXTRAS]"
# The wheel is built even if its kernels do not compile.
RUN python -c "from baton.kernels import native; assert native.builds(), 'the kernels were not built'"
USER 10001:10001


# Every command. torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
FROM runtime AS cuda
ARG TORCH_INDEX
ARG EXTRAS=all
# Triton compiles its launchers as a worker starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
RUN --mount=source=deploy,target=/deploy /deploy/install-torch "$PIP_CONSTRAINT" "${TORCH_INDEX:-default}"
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[$EXTRAS]"
RUN python -c "import torch; assert torch.version.cuda, 'this torch has no CUDA; give another TORCH_INDEX'"
# The path is where GKE mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
