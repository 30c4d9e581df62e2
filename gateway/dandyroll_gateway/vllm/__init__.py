"""vLLM's dialect: the fields that we add to a request, the probe, the scorer, and how a backend is reached."""
