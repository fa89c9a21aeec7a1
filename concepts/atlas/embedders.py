"""Loads sentence-transformers models, and embeds texts with them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from chiscope.configs.errors import UserError, first_line
from chiscope.store.checkpoints import ModelRef

_MOST_TOKENS = 512
"""Some models take 32,768, and one overlong line would then exhaust a device."""


def load_embedder(model: ModelRef, device: str | torch.device) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        embedder = SentenceTransformer(
            model.local_name(),
            revision=model.revision,
            device=str(device),
            model_kwargs={"dtype": torch.float32},
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{model.name} cannot be loaded: {first_line(error)}") from error
    if embedder.tokenizer.pad_token is None:
        raise UserError(f"{model.name} is no embedding model: its tokenizer cannot pad.")
    embedder.max_seq_length = min(embedder.max_seq_length or _MOST_TOKENS, _MOST_TOKENS)
    return embedder


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)


def embed(embedder: Any, texts: Sequence[str]) -> NDArray[np.float32]:
    """[texts, d], at unit length."""
    if not texts:
        return np.empty((0, embedder.get_embedding_dimension()), np.float32)
    size = 256 if embedder.device.type == "cuda" else 16
    with mixed_precision(embedder.device):
        vectors = embedder.encode(
            list(texts), batch_size=size, convert_to_tensor=True, show_progress_bar=False
        )
    return torch.nn.functional.normalize(vectors.float()).cpu().numpy()
