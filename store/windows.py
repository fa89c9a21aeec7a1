"""Where concepts peak in a set's documents, and the stretches of text around those places."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.store.folder import Folder
from chiscope.store.records import firings_of
from chiscope.store.sets import Part, StoredSet, read_rows

PEAK_COLUMNS = ["text_hash", "sinks", "window_tokens", "window_entries"]
PEAK_COLUMNS += ["concept", "peak", "position"]


class Peaks(NamedTuple):
    """A concept has one in each position window of a document where it fires."""

    document: NDArray[Any]
    concept: NDArray[Any]
    peak: NDArray[Any]
    position: NDArray[Any]
    """From the start of the document."""


def row_groups(
    folder: Folder, stored: StoredSet, part: Part, columns: list[str]
) -> Iterator[tuple[NDArray[Any], pa.Table]]:
    """The records of the documents that count, with their rows in the file."""
    documents = stored.documents(folder, part)
    rows = documents.filter(pc.invert(documents["skipped"]))["row"].to_numpy()
    for records in read_rows(folder, part.records, rows, columns):
        yield rows[: len(records)], records
        rows = rows[len(records) :]


def peaks_above(records: pa.Table, floor: NDArray[np.float32], window_width: int) -> Peaks:
    """Those higher than their concept's floor."""
    firings = firings_of(records)
    entries = np.flatnonzero(firings.peak > floor.take(firings.concept))
    window = np.searchsorted(np.cumsum(firings.window_entries), entries, side="right")
    document = np.searchsorted(np.cumsum(firings.windows), window, side="right")
    first_window = np.cumsum(firings.windows) - firings.windows
    position = (window - first_window[document]) * window_width + firings.position[entries]
    return Peaks(document, firings.concept[entries], firings.peak[entries], position)


def windows_around(
    records: pa.Table, document: NDArray[Any], position: NDArray[Any], width: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each window's start, and its tokens, filled up with −1: [window, width].

    It starts half its width before the position, and is shifted to stay inside the document.
    """
    tokens = records["tokens"].combine_chunks()
    length = tokens.value_lengths().to_numpy()[document]
    start = np.clip(position - width // 2, 0, np.maximum(length - width, 0))
    places = start[:, None] + np.arange(width)
    first = tokens.offsets.to_numpy()[document, None]
    ids = tokens.values.to_numpy().take(first + places, mode="clip")
    return start, np.where(places < length[:, None], ids, -1)


def split_text(
    tokenizer: Tokenizer, windows: NDArray[Any], cuts: Sequence[Sequence[int]], special: bool = True
) -> list[list[str]]:
    """Each window's text, cut at the starts and the ends of some spans of its tokens, in turn.

    Tokens decode differently alone, so a cut is found by decoding up to it.
    """
    ids = [row[row >= 0].tolist() for row in windows]
    heads = [row[:cut] for row, own in zip(ids, cuts, strict=True) for cut in own]
    decoded = iter(tokenizer.decode_batch(heads, not special))
    pieces = []
    for text, own in zip(tokenizer.decode_batch(ids, not special), cuts, strict=True):
        places = [0]
        for i, head in enumerate(islice(decoded, len(own))):
            place = len(commonprefix([head, text]))  # noqa: RUF071
            ends_inside_a_character = i % 2 and place < len(head)
            places.append(max(place + ends_inside_a_character, places[-1]))
        pieces.append([text[start:stop] for start, stop in pairwise([*places, len(text)])])
    return pieces
