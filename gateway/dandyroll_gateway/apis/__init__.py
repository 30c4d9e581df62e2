"""The APIs that clients speak. Each is a class of request, which brings its own filter and error shape. No I/O."""

from dandyroll_gateway.apis.completions import BatchRequest, ChatRequest, CompletionsRequest
from dandyroll_gateway.apis.messages import CountTokensRequest, MessagesRequest
from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.apis.responses import ResponsesRequest

APIS: dict[str, type[ModelRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/chat/completions/batch": BatchRequest,
    "/v1/completions": CompletionsRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountTokensRequest,
    **dict.fromkeys(("/v1/embeddings", "/classify", "/tokenize", "/detokenize"), ModelRequest),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), ModelRequest),
}
