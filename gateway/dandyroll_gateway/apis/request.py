"""The base classes of every API's request.

Only the fields that bear on the mark or the record are read. They are read with pydantic's lax rules, as vLLM reads
them, so that "0", "off" and false mean here what they would mean there. All other fields pass through unread.
"""

from typing import Any, ClassVar, NamedTuple, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.wire.body import Body, Fields, Json, split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import DATA, DONE, END, Capture, ResponseFilter
from dandyroll_policies.decision import Intent

MAX_READ_BYTES = 64_000
"""The largest field that is read here. None of them holds a prompt."""

_LOWEST_SAMPLED_TEMPERATURE = 0.01  # vLLM raises anything between 0 and this to it
_INPUTS = ("input", "prompt", "messages", "tokens")
_SCORED_PAIRS = ("query", "queries", "text_1", "data_1", "documents", "items", "text_2", "data_2")
_ONLY_WHETHER_SET = ("logit_bias", "allowed_token_ids", "bad_words")


class Lax(BaseModel):
    """Fields that are read as vLLM reads them."""

    model_config = ConfigDict(hide_input_in_errors=True, allow_inf_nan=False)


class ModelRequest(Lax):
    """Any request for a model. One that generates nothing is passed through, with no mark and no record."""

    operation: ClassVar[str] = ""
    """The operation's name in OpenTelemetry's GenAI conventions. By default it is the last word of the route."""
    prompt_fields: ClassVar[tuple[str, ...]] = (*_INPUTS, *_SCORED_PAIRS)
    """The fields that may hold the prompt."""
    backend_path: ClassVar[str | None] = None
    """The backend's route, if the request is translated to another API."""
    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)
    """The reply headers in which this API's clients look for the request's id."""
    quick_bytes: ClassVar[int] = 10**6
    """A larger body is read in a thread."""
    pass_through_fields: ClassVar[Json] = {}
    """Fields that are forced onto a passed-through request, so that the backend cannot generate."""

    model: str | None = Field(default=None, max_length=1024)
    cache_salt: str | None = None
    session_id: str | None = None

    @classmethod
    def backend_body(cls, data: bytes) -> Body:
        """Split a client's body into the fields of the backend's route."""
        return split_body(data)

    @classmethod
    def read(cls, fields: Fields) -> Self:
        """Read the fields that this class declares, or raise a 400."""
        names = cls.model_fields
        try:
            return cls.model_validate({name: _value(name, fields[name]) for name in fields if name in names})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise ApiError(400, "invalid_value", f"`{name}`: {problem['msg']}.", param=name) from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            message = "The body holds a number out of range, or text that is not UTF-8."
            raise ApiError(400, "invalid_json", message) from None

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return error.body

    @classmethod
    def error_event(cls, error: ApiError) -> bytes:
        """Return the event that ends a stream so that the API's official client raises."""
        return DATA + error.body + END + DATA + DONE + END

    @property
    def generation(self) -> "GenerationRequest | None":
        """This request if it makes the model generate, else None."""
        return None

    def choices(self, fields: Fields) -> int:
        """Return how many choices the reply will have."""
        return 1


class ChatTemplate(NamedTuple):
    """How vLLM's own Messages route adapts a request to the model's chat template."""

    system_first: bool = False
    """System turns from mid-conversation are merged into the leading one."""
    disabled_thinking_effort: str = "none"
    """The reasoning effort that stands for `thinking: disabled`."""


class GenerationRequest(ModelRequest):
    """A request that generates text. Each API overrides the methods that spell its fields."""

    api: ClassVar[str]
    """The API's name in a record."""
    returns_prompt_ids: ClassVar[bool] = True

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    watermarking: bool | None = None
    include_reasoning: bool = True
    request_id: str | None = None
    vllm_xargs: dict[str, Any] | None = None
    user: Any = None
    safety_identifier: Any = None

    # These reshape the distribution in ways that raw log-probabilities cannot show.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: bool = False
    allowed_token_ids: bool = False
    bad_words: bool = False
    min_tokens: Any = None
    thinking_token_budget: Any = None

    @property
    def generation(self) -> "GenerationRequest | None":
        return self

    @property
    def end_user(self) -> str | None:
        return next((name for name in (self.safety_identifier, self.user) if name and isinstance(name, str)), None)

    @property
    def misleads_raw_logprobs(self) -> bool:
        additive = abs(self.presence_penalty or 0) + abs(self.frequency_penalty or 0)
        forced = self.logit_bias or self.allowed_token_ids or self.bad_words or self.min_tokens
        return bool(forced or additive or self.thinking_token_budget is not None) or (self.repetition_penalty or 1) != 1

    @property
    def own_alternatives(self) -> int | None:
        """How many alternatives the client wants with each token's log-probability; None for no log-probabilities."""
        raise NotImplementedError

    @property
    def longest_reply(self) -> int | None:
        """The most tokens that the client allows for a choice."""
        raise NotImplementedError

    @property
    def previous_backend_tag(self) -> str | None:
        """The backend tag in `previous_response_id`, if any."""
        return None

    def check(self) -> None:
        """Raise a 400 if the request cannot be audited, or would be valid only with the fields that we add."""

    def intent(self, defaults: Sampling) -> Intent:
        """Return what the policy is to decide on, given the backend's default sampling."""
        temperature = defaults.temperature if self.temperature is None else self.temperature
        sampling = Sampling(
            temperature and max(temperature, _LOWEST_SAMPLED_TEMPERATURE),
            defaults.top_p if self.top_p is None else self.top_p,
            defaults.top_k if self.top_k is None else max(self.top_k, 0),
            defaults.min_p if self.min_p is None else self.min_p,
        )
        return Intent(sampling, opt_out=self.watermarking is False)

    def capture_fields(self, alternatives: int | None) -> Json:
        """Return the fields that make the backend send token ids, and log-probabilities with this many alternatives."""
        raise NotImplementedError

    def side_channel_fields(self, choices: int) -> Json | None:
        """Return the fields to send instead if the backend has the side channel. None if this request cannot use it."""
        return None

    def naming_fields(self, request_id: str, tag: str) -> Json:
        """Return the fields that name a reply which the backend stores. `tag` stands for the tenant and the backend."""
        return {}

    def chunking_fields(self, tokens: int) -> Json:
        """Return the fields that put at least this many tokens in a streamed chunk, if the API has any."""
        return {}

    def template_fields(self, fields: Json, template: ChatTemplate) -> Json:
        """Return the changes that a translated request needs under this backend's chat template."""
        return {}

    def prelude(self, fields: Json) -> Json | None:
        """Return a request to send first, or None. It fetches what vLLM leaves out once token ids are asked for."""
        return None

    def response_filter(self, capture: Capture) -> ResponseFilter:
        raise NotImplementedError


def _value(name: str, json: msgspec.Raw) -> Any:
    if name in _ONLY_WHETHER_SET:
        return len(json) > 100 or bool(msgspec.json.decode(json))
    if len(json) > MAX_READ_BYTES:
        raise ApiError(400, "field_too_large", f"`{name}` is larger than {MAX_READ_BYTES:,} bytes.", param=name)
    return msgspec.json.decode(json)
