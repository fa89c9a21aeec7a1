"""What a run keeps of each SAE or annotator, so that analysis and the report need no model."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.store.folder import FORMAT, FORMAT_KEY, Folder
from chiscope.store.sets import StoredSet


@dataclass(frozen=True)
class StoredDictionary:
    """One dictionary's records of every set."""

    name: str
    width: int
    max_tokens: int
    window: int
    tokenizer_file: str
    decoder_file: str
    sets: dict[str, StoredSet]
    """In the study's order, with a held-out share right after the reference."""
    is_annotator: bool = False
    """Whether it reads chunks instead of tokens, and so has no peak tokens and no NLL."""

    def tokenizer(self, folder: Folder) -> Tokenizer:
        return Tokenizer.from_buffer(folder.read(self.tokenizer_file))

    def directions(self, folder: Folder) -> NDArray[np.float16]:
        """The decoder's rows at unit length: [concept, model width]."""
        return safetensors.numpy.load(folder.read(self.decoder_file))["directions"]


def write_directions(folder: Folder, name: str, directions: NDArray[np.float16]) -> None:
    tensors = {"directions": directions}
    folder.write(name, safetensors.numpy.save(tensors, {FORMAT_KEY: str(FORMAT)}))
