"""The path of a request to a model. Start at pipeline.py."""
