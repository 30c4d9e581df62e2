"""Requests that generate nothing, and so need no mark and leave no record."""

from dandyroll_gateway.apis.request import ModelRequest


class EmbeddingsRequest(ModelRequest):
    operation = "embeddings"
    prompt_fields = ("input", "messages")


class ClassifyRequest(EmbeddingsRequest):
    operation = "classify"


class ScoreRequest(ModelRequest):
    operation = "score"
    prompt_fields = ("query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")


class RerankRequest(ScoreRequest):
    operation = "rerank"


class TokenizeRequest(ModelRequest):
    operation = "tokenize"
    prompt_fields = ("prompt", "messages")


class DetokenizeRequest(ModelRequest):
    operation = "detokenize"
    prompt_fields = ("tokens",)
