# The Compose gateway's settings, in place of the config folder's own. Restart the gateway after an edit.
metrics_listen: 0.0.0.0:9464
state: /var/lib/dandyroll/state
backends:
  - url: http://vllm:8000
    watermark: plugin
