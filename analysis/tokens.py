"""What each token of the vocabulary reads as, and what type of token it is."""

import unicodedata
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from chiscope.analysis.arrays import Ints

TOKEN_TYPES = (
    *("partial_character", "whitespace", "digits", "punctuation", "symbols", "non_latin"),
    *("capitalised_word_start", "lower_case_word_start", "word_piece", "mixed"),
)
_PROSE_PUNCTUATION = frozenset(".,;:!?'\"()-‘’“”–—…")
_INVALID = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """A tokenizer's tokens, by id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Many decoders drop the space before a text's first token, so each follows another.
        lead = tokenizer.encode("a", add_special_tokens=False).ids
        skip = len(tokenizer.decode(lead, skip_special_tokens=False))
        size = max(tokenizer.get_vocab().values()) + 1
        pairs = [[*lead, token] for token in range(size)]
        decoded = tokenizer.decode_batch(pairs, skip_special_tokens=False)
        self.texts: list[str] = [text[skip:] for text in decoded]

    @cached_property
    def types(self) -> Ints:
        """Each token's place in `TOKEN_TYPES`."""
        added = self._tokenizer.get_added_tokens_decoder()
        names = []
        for token, text in enumerate(self.texts):
            if token in added and added[token].special:
                names.append("mixed")
            elif _INVALID in text and not self._spells(token, text):
                names.append("partial_character")
            else:
                names.append(text_type(text))
        return np.array([TOKEN_TYPES.index(name) for name in names], np.int8)

    def _spells(self, token: int, text: str) -> bool:
        """Tells a token that really holds U+FFFD from one whose bytes are not valid UTF-8."""
        return token in self._tokenizer.encode(text, add_special_tokens=False).ids


def text_type(text: str) -> str:
    """The first type that fits a token of valid text."""
    stripped = text.strip()
    if not stripped:
        return "whitespace" if text else "mixed"
    if stripped.isascii() and stripped.isdigit():
        return "digits"
    if _PROSE_PUNCTUATION.issuperset(stripped):
        return "punctuation"
    if not any(character.isalnum() for character in stripped):
        return "symbols"
    if not text.isascii() and any(c.isalpha() and not _is_latin(c) for c in text):
        return "non_latin"
    if text[0] == " " and text[1:].isalpha():
        return "capitalised_word_start" if text[1].isupper() else "lower_case_word_start"
    return "word_piece" if text.isalpha() else "mixed"


def _is_latin(letter: str) -> bool:
    return "LATIN" in unicodedata.name(letter, "") or letter in "ªº"
