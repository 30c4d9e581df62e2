# From the repository's root: docker build -f deploy/docker/gateway.Dockerfile -t dandyroll-gateway .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS base
# numba's cache is for one kind of CPU, so name one that every node matches. On Arm, use `generic`.
ARG CPU=x86-64-v3
ENV PATH=/opt/dandyroll/bin:$PATH \
    NUMBA_CPU_NAME=$CPU \
    NUMBA_CPU_FEATURES=""

FROM base AS build
COPY . /opt/source
RUN python3 -m venv /opt/dandyroll \
 && pip install --no-cache-dir /opt/source
RUN NUMBA_CACHE_DIR=/opt/numba python /opt/source/deploy/docker/warm_cache.py

FROM base
COPY --from=build /opt/dandyroll /opt/dandyroll
COPY --from=build /opt/numba /opt/numba
# Any user may run it, since a mounted config folder is readable by its owner only.
RUN install -d -m 1777 /var/lib/dandyroll
ENV DANDYROLL_CONFIG=/etc/dandyroll \
    HF_HOME=/var/lib/dandyroll/huggingface \
    MPLCONFIGDIR=/tmp/matplotlib \
    NUMBA_CACHE_DIR=/tmp/numba
USER 10001:10001
EXPOSE 8080 9464
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8080/readyz', trust_env=False).raise_for_status()"]
# numba ignores a cache that it cannot write to.
ENTRYPOINT ["sh", "-c", "cp -R /opt/numba /tmp/ && exec dandyroll \"$@\"", "dandyroll"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
