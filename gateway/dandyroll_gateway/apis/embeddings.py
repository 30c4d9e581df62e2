"""Embeddings generate nothing, so they need no mark and leave no record."""

from dandyroll_gateway.apis.request import ModelRequest


class EmbeddingsRequest(ModelRequest):
    operation = "embeddings"
    prompt_fields = ("input", "messages")
