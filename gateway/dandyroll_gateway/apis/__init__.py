"""The APIs that clients speak. Each is a class of request, which brings its own tap and error shape. No I/O."""

from dandyroll_gateway.apis.chat import ChatRequest
from dandyroll_gateway.apis.completions import CompletionsRequest
from dandyroll_gateway.apis.embeddings import EmbeddingsRequest
from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.apis.responses import ResponsesRequest

APIS: dict[str, type[ModelRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionsRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/embeddings": EmbeddingsRequest,
}
