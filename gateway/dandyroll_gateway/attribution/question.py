"""One text to examine and what is known of it: a row of JSON Lines, or the body of a request."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from dandyroll_engine.detect import DetectionError, Hints, Sampling


class Question(msgspec.Struct, kw_only=True):
    text: str | None = None
    token_ids: list[int] | None = None
    id: str | int | None = None
    key: str | None = None
    tenant: str | None = None
    model: str | None = None
    since: str | None = None
    until: str | None = None
    prompt: str | list[int | dict[str, Any]] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**32)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None

    @property
    def content(self) -> str | list[int]:
        """Ids, where a row has both, are what the model really wrote."""
        content = self.text if self.token_ids is None else self.token_ids
        if content is None:
            raise DetectionError("expected `text` or `token_ids`")
        return content

    @property
    def hints(self) -> Hints:
        if self.temperature is None:
            return Hints(self.prompt)
        temperature = self.temperature and max(self.temperature, 0.01)  # as vLLM does
        return Hints(self.prompt, Sampling(temperature, self.top_p or 1, max(self.top_k or 0, 0), self.min_p or 0))

    @property
    def sha256(self) -> str:
        """Of the text in UTF-8, exactly as given, or of the ids as a JSON array without spaces."""
        content = self.content
        return hashlib.sha256(
            content.encode() if isinstance(content, str) else msgspec.json.encode(content)
        ).hexdigest()

    def with_defaults(self, defaults: dict[str, Any]) -> "Question":
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return msgspec.structs.replace(self, **missing)
