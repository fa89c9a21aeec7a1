"""The settings of a language model that answers questions, for naming and for the atlas."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from chiscope.configs.cluster import Engine
from chiscope.configs.section import Section

_PROVIDERS_KEYS = {"api.openai.com": "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}
_PROVIDERS_THINKING = 2048


class Budget(Section):
    """The most that all runs in one `output` may spend together."""

    requests: PositiveInt | None = None
    """Requests that a model worked on, whether or not the answer was of use."""
    tokens: PositiveInt | None = None
    """Tokens read and written."""


class LanguageModel(Section):
    """A model behind an endpoint, or else one that runs on the cluster."""

    model: Annotated[str, Field(min_length=1)]
    """Its name at the endpoint. Without one: a hub name, `name@revision` or a folder."""
    endpoint: str | None = None
    """The API's base URL. Text leaves the cluster only if this is set."""
    api: Literal["auto", "openai", "anthropic"] = "auto"
    """`auto` takes Anthropic's for api.anthropic.com, and OpenAI's for any other host."""
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    """The environment variable with the key. By default a provider's own, or CHISCOPE_API_KEY."""
    structured: bool = True
    """Whether the endpoint is given a JSON schema to hold its answers to."""
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 16
    """Requests under way at once."""
    requests_per_minute: PositiveFloat | None = None
    """The endpoint's rate limit."""
    tokens_per_minute: PositiveFloat | None = None
    """The endpoint's rate limit."""
    timeout: PositiveFloat = 300
    """Seconds after which a request is sent again."""
    attempts: Annotated[int, Field(ge=1, le=10)] = 3
    """How often a question is asked before a refused, cut-off or malformed answer is final."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """By default an endpoint's own, and 0 for a local model's first attempt."""
    thinking_tokens: NonNegativeInt | None = None
    """Room for reasoning before an answer. By default 2,048 at the two providers, else none."""
    engine: Engine = "auto"
    """What runs a local model."""
    context: Annotated[int, Field(ge=64)] = 8192
    """The most tokens of a local model's prompt and answer, if the model takes that many."""
    per_field: bool = False
    """Whether a local model completes each field alone, as it always does without vLLM."""

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if self.endpoint is None:
            if given := {"api", "key_variable"} & self.model_dump(exclude_defaults=True).keys():
                raise ValueError(f"{min(given)} needs an endpoint")
            return self
        url = urlsplit(self.endpoint)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("endpoint is a URL, such as http://127.0.0.1:8000/v1")
        if "@" in url.netloc or url.query:
            raise ValueError(
                "endpoint is stored with the run, so it must hold no password or query. "
                f"Put the key in the environment variable {self.key_name}"
            )
        if self.per_field:
            raise ValueError("per_field is for a local model, which has no endpoint")
        return self

    @property
    def host(self) -> str:
        return urlsplit(self.endpoint or "").hostname or ""

    @property
    def is_provider(self) -> bool:
        return self.host in _PROVIDERS_KEYS

    @property
    def is_anthropic(self) -> bool:
        return self.api == "anthropic" or (self.api == "auto" and self.host == "api.anthropic.com")

    @property
    def key_name(self) -> str:
        """A provider's key is never sent to another host unless the user says so."""
        return self.key_variable or _PROVIDERS_KEYS.get(self.host, "CHISCOPE_API_KEY")

    @property
    def thinking_room(self) -> int:
        usual = _PROVIDERS_THINKING if self.is_provider else 0
        return usual if self.thinking_tokens is None else self.thinking_tokens
