"""Reads the pairs of texts that a model chooses between."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chiscope.configs.bundled import PREFIX, configs_of
from chiscope.configs.errors import UserError
from chiscope.configs.sets import Reading
from chiscope.store.corpus.listing import CorpusFile, list_files
from chiscope.store.corpus.streams import InOrder, Survey
from chiscope.store.texts import Document

BINOMIALS = f"{PREFIX}binomials"
MAX_PAIRS = 100_000
MAX_CHARACTERS = 8192


class Pair(NamedTuple):
    first: str
    second: str


def read_pairs(
    files: str | Sequence[str], first: str = "first", second: str = "second"
) -> list[Pair]:
    """Without the blanks around each text, which a spreadsheet hides and a tokenizer does not."""
    patterns = [files] if isinstance(files, str) else files
    bundled = str(configs_of("steer")["binomials"].with_suffix(".csv"))
    pairs: list[Pair] = []
    for file in list_files([bundled if each == BINOMIALS else each for each in patterns]).files:
        if file.format == "text":
            raise UserError(
                f"{file.url} has no columns. Save pairs as .csv, .tsv, .jsonl or .parquet."
            )
        # Both columns are read to the end first, so that a missing one is called that.
        columns = [list(_column(file, name, MAX_PAIRS - len(pairs))) for name in (first, second)]
        for cells in zip(*columns, strict=True):
            if pair := _pair(dict(zip((first, second), cells, strict=True))):
                pairs.append(pair)
    if not pairs:
        raise UserError(f"{patterns[0]} holds no pair.")
    return pairs


def note_on(pairs: Sequence[Pair]) -> str | None:
    """Texts are scored as they are, but a pasted no-break space changes every token near it."""
    odd = [
        (number, character)
        for number, pair in enumerate(pairs, 1)
        for character in "".join(pair)
        if not character.isprintable() and character not in "\n\t"
    ]
    if not odd:
        return None
    return (
        f"{len(dict(odd)):,} of the pairs have characters that do not show, such as "
        f"U+{ord(odd[0][1]):04X} in pair {odd[0][0]:,}. The model reads them as they are."
    )


def _column(file: CorpusFile, name: str, room: int) -> Iterator[Document]:
    stream = InOrder((file,), Reading(text=[name]), None, MAX_CHARACTERS)
    for count, (cell, _) in enumerate(stream.scan(Survey())):
        if count == room:
            raise UserError(f"{file.url}: there are over {MAX_PAIRS:,} pairs, which is the limit.")
        yield cell


def _pair(cells: dict[str, Document]) -> Pair | None:
    pair = Pair(*(cell.text.strip() for cell in cells.values()))
    if not any(pair):
        return None
    for name, cell in cells.items():
        if cell.cut_off:
            raise UserError(
                f"Pair {cell.id}: {name} is over {MAX_CHARACTERS:,} characters, the limit."
            )
        if not cell.text.strip():
            raise UserError(f"Pair {cell.id}: {name} is empty.")
    if pair.first == pair.second:
        raise UserError(f"Pair {cell.id}: its two texts are the same.")
    return pair
