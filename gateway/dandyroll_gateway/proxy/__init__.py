"""The path of a request for a model. Start at `pipeline.serve`."""
