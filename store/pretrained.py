"""Loads configs, tokenizers and models with `transformers`, for capture and for rollouts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from safetensors import SafetensorError

from chiscope.configs.errors import UserError, first_line
from chiscope.store.checkpoints import ModelRef

CONTROL_TOKEN = re.compile(r"<\|.*\|>$")
"""Added tokens of this form steer a model even where its tokenizer does not flag them special."""


def load_config(model: ModelRef) -> Any:
    with _loading(model) as pinned:
        return transformers.AutoConfig.from_pretrained(model.local_name(), **pinned)


def load_tokenizer(model: ModelRef) -> Any:
    with _loading(model) as pinned:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.local_name(), **pinned)
    # From a folder without tokenizer files, some classes build one that knows no text.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{model.name} has no tokenizer files.")
    return tokenizer


def load_model(
    model: ModelRef, model_class: Any = transformers.AutoModelForCausalLM, **options: Any
) -> Any:
    """Refuses a checkpoint that lacks weights, which `transformers` would fill in at random."""
    if getattr(load_config(model).get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # in 5.19 and before, the default drops the cap
    with _loading(model) as pinned:
        loaded, report = model_class.from_pretrained(
            model.local_name(), output_loading_info=True, **pinned, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{model.name} lacks {len(missing)} weights, such as {missing[0]}.")
    return loaded.requires_grad_(False)


def positions(config: Any) -> int | None:
    """The longest sequence that a model takes, if it has a limit."""
    limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


@contextmanager
def _loading(model: ModelRef) -> Iterator[dict[str, Any]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield {"revision": model.revision, "trust_remote_code": False}
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"{model.name} cannot be loaded: {first_line(error)}") from error
