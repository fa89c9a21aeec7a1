"""Answers questions with a model on this machine, through a rollout engine."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from os.path import commonprefix

import torch

from chiscope.concepts.language import chat, short
from chiscope.concepts.language.answers import Attempt, Request
from chiscope.concepts.language.questions import Answer, Question
from chiscope.configs.errors import UserError
from chiscope.configs.language import LanguageModel
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.prompts import Completion, Prompt
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import digest
from chiscope.store.pretrained import load_config, positions

_RETRY_TEMPERATURE = 0.7


class LocalModel:
    def __init__(
        self, settings: LanguageModel, model: ModelRef, device: torch.device, gpus: int = 1
    ) -> None:
        vocabulary = Vocabulary.of(model)
        self.settings, self.tokenizer, self.ends = settings, vocabulary.tokenizer, vocabulary.stop
        if not self.tokenizer.chat_template:
            raise UserError(f"{model.name} has no chat template. Questions need an instruct model.")
        self.context = min(settings.context, positions(load_config(model)) or settings.context)
        self.engine = open_engine(settings.engine, model, self.context, device, gpus)
        self.per_field = settings.per_field or not self.engine.constrains
        backend = self.tokenizer.backend_tokenizer
        pieces = backend.decode_batch([[i] for i in range(len(self.tokenizer))])
        self._line_ends = frozenset(self.ends) | {i for i, s in enumerate(pieces) if "\n" in s}
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        controls = [f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in added if s[1:].strip()]
        self._inside_controls = re.compile("|".join(controls) or "(?!)")
        self._first_token = cache(self._first_token_of)

    def __call__(self, requests: Sequence[Request]) -> list[Attempt]:
        prompts = [self._prompts(*request) for request in requests]
        fitting = [
            own if all(len(p.ids) + p.length <= self.context for p in own) else []
            for own in prompts
        ]
        completions = iter(self.engine.generate([prompt for own in fitting for prompt in own]))
        attempts = []
        for (question, _), own in zip(requests, fitting, strict=True):
            done = list(islice(completions, len(own)))
            texts = [self.tokenizer.decode(c.ids, skip_special_tokens=True) for c in done]
            answer = self._answer(question, done, texts) if own else Answer(None, "rejected")
            tokens = max((len(p.ids) for p in own), default=0) + sum(len(c.ids) for c in done)
            attempts.append(Attempt(question.key, answer, tokens, " | ".join(texts)))
        return attempts

    def _prompts(self, question: Question, earlier: int) -> list[Prompt]:
        temperature = self.settings.temperature or (_RETRY_TEMPERATURE if earlier else 0)
        seed = digest(question.key, earlier) >> 1
        if not self.per_field:
            ids = self._encode(self._conversation(chat.messages_of(question)))
            room, schema = chat.room_for(question, earlier), question.schema()
            return [Prompt(ids, room, seed, self.ends, temperature, schema=schema)]
        head = self._conversation(short.messages_of(question, self._first_token))
        return [
            Prompt(self._encode(head + lead), 1, choices=choices)
            if choices
            else Prompt(self._encode(head + lead), tokens, seed, self._line_ends, temperature)
            for lead, tokens, choices in (
                short.blank_of(field, self._first_token) for field in question.fields
            )
        ]

    def _answer(
        self, question: Question, completions: Sequence[Completion], texts: Sequence[str]
    ) -> Answer:
        if not self.per_field:
            ended = completions[0].ids[-1] in self.ends
            return chat.answer_in(texts[0], question) if ended else Answer(None, "cut_off")
        given = {
            field.name: short.value_of(
                field, text.partition("\n")[0], done.ids[-1] in self._line_ends, done.chances
            )
            for field, text, done in zip(question.fields, texts, completions, strict=True)
        }
        if values := question.parse(given):
            return Answer(values)
        return Answer(None, "cut_off" if None in given.values() else "malformed")

    def _conversation(self, messages: list[chat.Message]) -> str:
        """Not every template has a system role. A space inside a control token makes it text."""
        system, first, *rest = messages
        first = first | {"content": f"{system['content']}\n\n{first['content']}"}
        safe = [
            m | {"content": self._inside_controls.sub(" ", m["content"])} for m in (first, *rest)
        ]
        text: str = self.tokenizer.apply_chat_template(
            safe, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return text

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def _first_token_of(self, text: str) -> int:
        """After a colon, since some tokenizers begin any text with a space of their own."""
        before, after = self._encode("a:"), self._encode(f"a:{text}")
        return after[min(len(commonprefix([before, after])), len(after) - 1)]  # noqa: RUF071
