listen: 127.0.0.1:8080
# metrics_listen: 127.0.0.1:9464     # Prometheus; keep it out of the tenants' reach
# redis: redis://127.0.0.1:6379      # left out, an embedded server keeps the records in ./state

# `dandyroll check` probes each backend, and prints the `vllm serve` line for one that does not match.
backends:
  - url: "http://127.0.0.1:8000"
    # For stock vLLM, what it was started with. For one started with `dandyroll vllm-args`, just: plugin
    watermark: plugin
    # api_key_file: backend.secret   # if vLLM runs with --api-key
