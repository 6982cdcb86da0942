# From the repository's root: docker build -f docker/Dockerfile -t rwpeer:cpu .

FROM python:3.14-slim AS build
# One of PyTorch's builds: cpu, or cu130 for CUDA 13.0. Those wheels bring CUDA's libraries along.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
ENV PATH=/opt/rwpeer/bin:$PATH PIP_NO_CACHE_DIR=1
# Only these two come from that index, so a mirror needs no more.
RUN python -m venv /opt/rwpeer \
    && pip download --no-deps --index-url "$TORCH_INDEX" --dest /wheels torch torchvision \
    && pip install /wheels/*.whl \
    && cd /opt/rwpeer/lib/python3.14/site-packages/torch \
    && rm -rf /wheels include test

# What a task file imports besides, such as "transformers pandas".
ARG PACKAGES=""
COPY pyproject.toml README.md /source/
COPY peer /source/peer
COPY orchestrator /source/orchestrator
RUN pip install /source $PACKAGES

FROM python:3.14-slim
RUN useradd --uid 1000 --user-group --create-home rwpeer \
    && install -d -o rwpeer -g rwpeer /cache
COPY --from=build /opt/rwpeer /opt/rwpeer
ENV PATH=/opt/rwpeer/bin:$PATH HOME=/home/rwpeer XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /home/rwpeer
ENTRYPOINT ["rwpeer"]
CMD ["--help"]
