# From the repository's root: docker build -f deploy/docker/vllm.Dockerfile -t dandyroll-vllm .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${VLLM_IMAGE}
COPY . /opt/source
RUN python3 -m pip install --no-cache-dir /opt/source/engine
EXPOSE 8000
# The arguments are those of `vllm serve`, starting with the model.
ENTRYPOINT ["sh", "-c", "flags=$(dandyroll vllm-args --keys /etc/dandyroll/keys) && exec vllm serve \"$@\" $flags", "vllm"]
