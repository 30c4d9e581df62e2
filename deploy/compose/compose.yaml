# A gateway, one vLLM on this machine's NVIDIA GPU, and Redis. From this folder:
#
#   dandyroll init config --plugin
#   MODEL=Qwen/Qwen3-8B CONFIG_OWNER=$(id -u):$(id -g) docker compose up --build
name: dandyroll

services:
  gateway:
    build: {context: ../.., dockerfile: deploy/docker/gateway.Dockerfile}
    command: [serve, --listen, "0.0.0.0:8080", --workers, "${WORKERS:-2}"]
    user: ${CONFIG_OWNER:?set it to the user:group that owns the config folder}
    environment:
      DANDYROLL_REDIS: redis://redis:6379
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_PROTOCOL:
    volumes:
      - type: bind
        source: ${CONFIG:-./config}
        target: /etc/dandyroll
        read_only: true
        bind: {create_host_path: false}
      - ./dandyroll.yaml:/etc/dandyroll/dandyroll.yaml:ro
      - spool:/var/lib/dandyroll
    # The gateway speaks plain HTTP. Put TLS in front of it before publishing it beyond this machine.
    ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
    networks: [engines, metrics, records]
    depends_on: [redis, vllm]  # so that they stop after it has drained
    stop_grace_period: 180s  # timeouts.drain, and a minute to flush
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  # Not published: whoever reaches it can generate unmarked, or with any key.
  vllm:
    build: {context: ../.., dockerfile: deploy/docker/vllm.Dockerfile}
    command: ["${MODEL:?set it to the model to serve}", --port, "8000"]
    environment:
      HF_TOKEN:
    volumes:
      - type: bind
        source: ${CONFIG:-./config}/keys
        target: /etc/dandyroll/keys
        read_only: true
        bind: {create_host_path: false}
      - /dev/null:/etc/dandyroll/keys/signing.pem:ro  # the engine has no use for it
      - models:/root/.cache
    networks: [engines]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    restart: unless-stopped

  redis:
    image: redis:8
    command: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, everysec, --maxmemory-policy, noeviction]
    volumes: ["records:/data"]
    networks: [records]
    stop_grace_period: 60s
    restart: unless-stopped

networks:
  engines:
  metrics: {internal: true}  # for a Prometheus to join
  records: {internal: true}

volumes:
  models:
  records:
  spool:
