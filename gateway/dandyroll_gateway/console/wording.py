"""A record, and the state of a backend, in plain words."""

STATUSES = {
    "marked": "The gateway found the mark in this response as it went out.",
    "weak": "The mark was asked for, but the model had too little choice of words for the gateway to confirm it.",
    "missing": "This response should have been marked, and is not.",
    "bypassed": "This response is not marked, because the request's settings left the model no choice of words.",
    "off": "This response is not marked, because no mark was asked for.",
    "unchecked": "The mark was asked for, but the gateway could not look for it.",
}
STATUS_NAMES = {
    "marked": "Confirmed",
    "weak": "Too faint to confirm",
    "missing": "Missing",
    "bypassed": "Could not be applied",
    "off": "Not asked for",
    "unchecked": "Not checked",
}
ENDINGS = {
    "stop": "The model finished its answer.",
    "length": "It reached its limit of length.",
    "tool_calls": "The model called a tool.",
    "client_left": "The application hung up before the end.",
    "backend_failed": "The model's server failed before the end.",
    "gateway_stopped": "The gateway was stopped before the end.",
}
WARNINGS = {
    "temperature-zero": "The application asked for the likeliest word every time (temperature 0).",
    "near-greedy": "The application's settings left the model almost no choice.",
    "top-k-one": "The application allowed only the likeliest word (top_k 1).",
    "beam-search": "The application asked for beam search, which makes no random choice.",
    "temperature-raised": "The gateway gave the model more choice, so that it could be marked.",
    "near-ties": "The mark chose only among words that were nearly as likely as the best.",
    "identical-choices": "Several answers were asked for under one key, so they may be alike.",
    "opted-out": "The application asked for no mark, and was allowed that.",
    "opt-out-denied": "The application asked for no mark, and was not allowed that.",
    "previous-key": "It was marked with the tenant's earlier key.",
}


def backend_state(up: bool, able: int, policies: int) -> str:
    """`able` of the caller's `policies` passed the backend's probe."""
    if not up:
        return "Not answering"
    if able == policies:
        return "In use: it passed its probe"
    return "In use for only some of your keys" if able else "Not in use: it has not passed its probe"
