"""Models, SAEs and text to time capture on. Large models have random weights in the real shapes."""

import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from chiscope.capture.weights import blocks_path
from tests import tiny


class Shape(NamedTuple):
    config: dict | None
    block: int
    latents: int
    l0: int
    max_tokens: int = 1024


def _sizes(kind, width, mlp, blocks, heads, vocabulary, **others):
    names = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers")
    names += ("num_attention_heads", "vocab_size")
    return dict(zip(names, (kind, width, mlp, blocks, heads, vocabulary), strict=True)) | others


SHAPES = {
    "olmo-3-7b": Shape(_sizes("olmo3", 4096, 11_008, 32, 32, 100_278), 16, 65_536, 100),
    "pythia-1.4b": Shape(_sizes("gpt_neox", 2048, 8192, 24, 16, 50_304), 10, 65_536, 100),
    "pythia-160m": Shape(_sizes("gpt_neox", 768, 3072, 12, 12, 50_304), 7, 24_576, 50),
    "smollm2-135m": Shape(None, 12, 4096, 32, max_tokens=128),
}


@cache
def source_text():
    """Real text that every machine has: Python's own modules."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return " ".join(" ".join(path.read_text("utf-8").split()) for path in files)


def documents_of(tokenizer, count, median, longest, seed=0):
    """Token ids, of log-normal lengths cut at `longest`."""
    random = np.random.default_rng(seed)
    ids = np.array(tokenizer.encode(source_text()[:3_000_000], verbose=False), np.int32)
    lengths = np.clip(random.lognormal(np.log(median), 0.8, count), 16, longest).astype(int)
    starts = random.integers(len(ids) - longest, size=count)
    return [ids[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def save_model(shape, folder, device):
    """Returns the model's name. A real one is left on the hub."""
    if not shape.config:
        return "HuggingFaceTB/SmolLM2-135M"
    if not (folder / "tokenizer.json").exists():
        config = transformers.AutoConfig.for_model(
            **shape.config, eos_token_id=0, pad_token_id=None
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        words = Tokenizer(models.BPE())
        words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=[tiny.END], initial_alphabet=alphabet, show_progress=False
        )
        words.train_from_iterator([source_text()], trainer)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token=tiny.END
        ).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def save_sae(shape, kind, folder, model, sample):
    """A JumpReLU SAE's thresholds are set so that it has the shape's L0 on the sample."""
    if not shape.config and kind == "jumprelu":
        return "chiscope:smollm2-135m-l12"
    hook = {"hook_name": f"{blocks_path(model)}.{shape.block}"}
    sizes = {"width": shape.latents, "d_in": model.config.hidden_size}
    sae = tiny.make_sae(kind, metadata=hook, **sizes, **({"k": shape.l0} if kind == "topk" else {}))
    rows = (torch.tensor(ids, device=model.device).long()[None] for ids in sample)
    outputs = (model.base_model(ids, output_hidden_states=True) for ids in rows)
    x = torch.cat([output.hidden_states[shape.block + 1][0, 1:] for output in outputs]).float()
    sae.b_dec.copy_(x.mean(0))
    if kind == "jumprelu":
        values = (x - x.mean(0)) @ sae.W_enc.to(x.device) + sae.b_enc.to(x.device)
        sae.threshold.fill_(values.topk(shape.l0).values[:, -1].mean().item())
    sae.save_model(folder)
    return str(folder)


def flop_per_token(model, blocks, documents, outputs):
    """Of the products in some blocks, their attention, and a last one with `outputs` columns."""
    held = model.get_submodule(blocks_path(model))[:blocks]
    weights = sum(weight.numel() for weight in held.parameters() if weight.ndim > 1)
    lengths = np.array([len(ids) for ids in documents], float)
    context, width = (lengths**2).sum() / 2 / lengths.sum(), model.config.hidden_size
    return 2 * weights + 4 * blocks * context * width + 2 * width * outputs
