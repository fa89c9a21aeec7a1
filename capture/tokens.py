"""Text to token ids, as the SAE saw them in training."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import CONTROL_TOKEN, load_tokenizer

Tokens = NDArray[np.int32]

_CHARACTERS_PER_TOKEN = 6
_UNSETTLED_TOKENS = 32
"""Cutting a text can change how its last few tokens are split."""


class DocumentTokenizer:
    """Cuts each document to `max_tokens`, BOS included. Control tokens in the text stay text."""

    def __init__(self, model: ModelRef, max_tokens: int, prepend_bos: bool) -> None:
        tokenizer = load_tokenizer(model)
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_padding()
        self.backend.no_truncation()
        added = [token.content for token in self.backend.get_added_tokens_decoder().values()]
        controls = [AddedToken(name, special=True) for name in added if CONTROL_TOKEN.match(name)]
        self.backend.add_special_tokens(controls)
        self.backend.encode_special_tokens = True
        has_bos = prepend_bos and tokenizer.bos_token_id is not None
        self.prefix: list[int] = [tokenizer.bos_token_id] if has_bos else []
        self.room = max_tokens - len(self.prefix)

    def __call__(self, texts: Sequence[str]) -> tuple[list[Tokens], list[bool]]:
        """Each text's tokens, and whether it was cut. A blank text has none, not even a BOS."""
        ids: list[list[int]] = [[] for _ in texts]
        enough = self.room + _UNSETTLED_TOKENS
        characters = enough * _CHARACTERS_PER_TOKEN
        left = [i for i, text in enumerate(texts) if re.search(r"\S", text)]
        while left:  # only as much of a long text is tokenized as it takes
            heads = [texts[i][:characters] for i in left]
            encodings = self.backend.encode_batch_fast(heads, add_special_tokens=False)
            for i, encoding in zip(left, encodings, strict=True):
                ids[i] = encoding.ids
            left = [i for i in left if len(ids[i]) < enough and len(texts[i]) > characters]
            characters *= 4
        tokens = [np.array(own and self.prefix + own[: self.room], np.int32) for own in ids]
        return tokens, [len(own) > self.room for own in ids]
