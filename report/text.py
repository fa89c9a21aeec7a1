"""Users' text, made fit for a label or a file name."""

import re

from chiscope.store.hashing import fingerprint

_BLANKS = {" ": "␣", "\n": "↵", "\t": "⇥", "\xa0": "⍽"}
_LONGEST = 28


def visible(text: str) -> str:
    """With a sign or an escape for each character that would not show, or would act."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _BLANKS.get(c, ascii(c)[1:-1]) for c in text)


def token_label(token: str) -> str:
    """A token without the spaces around it, unless they are all it has."""
    return visible(token.strip(" ")) or _BLANKS[" "] * min(len(token), 4) or "∅"


def shortened(name: str) -> str:
    """Cut in the middle, since the names of checkpoints differ at their ends."""
    name, half = visible(name), _LONGEST // 2
    return name if len(name) <= _LONGEST else f"{name[: half - 1]}…{name[-half:]}"


def file_name(name: str) -> str:
    """Safe on any storage. Names that differ, if only by case, stay different."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-")
    return name if plain == name else f"{plain}-{fingerprint(name)[:6]}".lstrip("-")
