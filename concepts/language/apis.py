"""One request to an OpenAI-compatible server or to Anthropic's API, through its official SDK."""

import os
from typing import Any, NamedTuple

from chiscope.concepts.language.chat import messages_of
from chiscope.concepts.language.questions import Failure, Question
from chiscope.configs.errors import UserError
from chiscope.configs.language import LanguageModel


class Reply(NamedTuple):
    text: str
    failure: Failure | None
    tokens: int | None
    """Read and written, if the server says."""


def key_for(settings: LanguageModel) -> str:
    """A server of one's own may need none, but the SDKs insist on some."""
    key = os.environ.get(settings.key_name, "").strip()
    if not key and (settings.is_provider or settings.key_variable):
        raise UserError(f"{settings.host} needs a key in the environment: set {settings.key_name}.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{settings.key_name} holds characters that no key has.")
    return key or "no-key"


class OpenAI:
    _FAILURES: dict[str, Failure] = {"length": "cut_off", "content_filter": "refused"}

    def __init__(self, settings: LanguageModel) -> None:
        import openai

        self.sdk, self.settings = openai, settings
        self.client: Any = openai.OpenAI(**_client_options(settings, openai))

    def __call__(self, question: Question, room: int) -> Reply:
        settings, omit = self.settings, self.sdk.omit
        schema = {"name": "answer", "schema": question.schema(), "strict": True}
        form = {"type": "json_schema", "json_schema": schema}
        # OpenAI's own newer models refuse the older name, and some servers know no other.
        limit = "max_completion_tokens" if settings.is_provider else "max_tokens"
        response = self.client.chat.completions.create(
            model=settings.model,
            messages=messages_of(question),
            response_format=form if settings.structured else omit,
            temperature=omit if settings.temperature is None else settings.temperature,
            **{limit: room},
        )
        if not getattr(response, "choices", None):
            raise UserError(f"{settings.endpoint} does not answer as OpenAI's API does.")
        choice = response.choices[0]
        failure = "refused" if choice.message.refusal else self._FAILURES.get(choice.finish_reason)
        tokens = response.usage and response.usage.total_tokens
        return Reply(choice.message.content or "", failure, tokens)


class Anthropic:
    _FAILURES: dict[str, Failure] = {
        "max_tokens": "cut_off",
        "model_context_window_exceeded": "cut_off",
        "refusal": "refused",
    }

    def __init__(self, settings: LanguageModel) -> None:
        import anthropic

        self.sdk, self.settings = anthropic, settings
        options = _client_options(settings, anthropic)
        options["base_url"] = options["base_url"].rstrip("/").removesuffix("/v1")  # the SDK adds it
        self.client: Any = anthropic.Anthropic(**options)

    def __call__(self, question: Question, room: int) -> Reply:
        settings, (system, *messages) = self.settings, messages_of(question)
        form = {"type": "json_schema", "schema": self.sdk.transform_schema(question.schema())}
        sampling = {} if settings.temperature is None else {"temperature": settings.temperature}
        response = self.client.messages.create(
            model=settings.model,
            system=system["content"],
            messages=messages,
            max_tokens=room,
            output_config={"format": form} if settings.structured else self.sdk.omit,
            extra_body=sampling,
        )
        if not getattr(response, "stop_reason", None):
            raise UserError(f"{settings.endpoint} does not answer as Anthropic's API does.")
        text = "".join(block.text for block in response.content if block.type == "text")
        tokens = response.usage.input_tokens + response.usage.output_tokens
        return Reply(text, self._FAILURES.get(response.stop_reason), tokens)


def _client_options(settings: LanguageModel, sdk: Any) -> dict[str, Any]:
    """The SDK neither retries, which would evade the limits, nor follows text to another host."""
    return {
        "base_url": settings.endpoint,
        "api_key": key_for(settings),
        "timeout": settings.timeout,
        "max_retries": 0,
        "http_client": sdk.DefaultHttpxClient(follow_redirects=False),
    }
