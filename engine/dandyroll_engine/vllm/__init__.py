"""The vLLM plugin: a key, scheme, width and dedup scope for each request, in one engine.

`frontend` and `collectors` run in vLLM's API server. `worker`, `sampler` and `key_lookup` run beside the model.
"""
