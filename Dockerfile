# Any base with python3 3.11 or later, its venv module and glibc. Give a digest for a repeatable build.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/kvpick
WORKDIR /src
# Dependencies first, so that a change to the code does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        print(*p["dependencies"], *p["optional-dependencies"]["otel"], sep="\n")' > requirements.txt \
    && /opt/kvpick/bin/pip install -c constraints.txt -r requirements.txt
COPY README.md LICENSE ./
COPY extproc extproc
RUN /opt/kvpick/bin/pip install -c constraints.txt .

FROM ${BASE}
COPY --from=build /opt/kvpick /opt/kvpick
# The index's loops are compiled now, for any CPU, and are then read from the read-only root filesystem.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_LOCATOR_CLASSES=extproc.index.compiling.ReadOnlyCache
RUN /opt/kvpick/bin/python -c 'import extproc.index.layout_kernels'
# The user has no home of its own, and the hub's client needs somewhere to put a tokenizer.
ENV PATH=/opt/kvpick/bin:$PATH HF_HOME=/tmp/huggingface PYTHONUNBUFFERED=1
# A number, since the kubelet cannot tell whether a name is root.
USER 10001:10001
EXPOSE 9002 9003 9090
ENTRYPOINT ["kvpick"]
# A manifest's `args` replace this. They may leave out `serve` if they begin with one of its flags.
CMD ["serve"]
