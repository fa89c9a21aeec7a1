"""Tiny random models, tokenizers and SAEs in the real architectures, saved as users have them."""

import json

import sae_lens
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from chiscope.configs.bundled import calibration_texts

WIDTH = 32
END, TURN = "<|endoftext|>", "<|im_end|>"

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
    "initializer_range": 0.15,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_OPT = _SIZES | {"ffn_dim": 64, "init_std": 0.15}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 20}

ARCHITECTURES = {
    "llama": ("llama", _GROUPED),
    "olmo3": ("olmo3", _GROUPED | _SLIDING | {"rope_scaling": YARN}),
    "qwen3": ("qwen3", _GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 8}),
    "gemma2": (
        "gemma2",
        _GROUPED | _SLIDING | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0},
    ),
    "gemma3": ("gemma3_text", _GROUPED | _SLIDING),
    "gpt_neox": ("gpt_neox", _SIZES),
    "gpt2": (
        "gpt2",
        {"n_embd": WIDTH, "n_layer": 4, "n_head": 4, "n_positions": 160, "initializer_range": 0.15},
    ),
    "opt": ("opt", _OPT | {"word_embed_proj_dim": WIDTH}),
    "opt_post_norm": ("opt", _OPT | {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "qwen3_moe": ("qwen3_moe", _GROUPED | _EXPERTS),
    "gpt_oss": (
        "gpt_oss",
        _GROUPED | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen3_next": (
        "qwen3_next",
        _GROUPED
        | _EXPERTS
        | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
        | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2)
        | {"shared_expert_intermediate_size": 16}
        | {"layer_types": ["full_attention", "linear_attention"] * 2},
    ),
    "bloom": (
        "bloom",
        {"hidden_size": WIDTH, "n_layer": 4, "n_head": 4, "initializer_range": 0.15},
    ),
    "mamba": ("mamba", {"hidden_size": WIDTH, "num_hidden_layers": 4, "state_size": 4}),
}


def tokenizer(*, bos=None, adds_bos=False, eos=END, vocabulary=400):
    """End of text has id 0. Like Olmo's and Pythia's, it has added tokens that are not special."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary - 2,
        special_tokens=[END, TURN, "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(calibration_texts(), trainer)
    backend.add_tokens([AddedToken(text, special=False) for text in ("<|fim_prefix|>", "    ")])
    if adds_bos:
        pair = (bos, backend.token_to_id(bos))
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[pair])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos
    )


def save_model(folder, architecture="llama", *, seed=0, words=None, change=None, **settings):
    kind, sizes = ARCHITECTURES[architecture]
    words = words or tokenizer()
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, **json.loads(json.dumps(sizes | ids | settings))
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if change:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def make_sae(
    kind="jumprelu", *, width=128, d_in=WIDTH, scale=1.0, seed=0, metadata=None, **settings
):
    """Every parameter is random, so that an encoder that skips one is caught."""
    sae_class, config_class = sae_lens.registry.get_sae_class(kind)
    if kind in ("topk", "abstopk"):
        settings.setdefault("k", 8)
    described = {"hook_name": "model.layers.1", "prepend_bos": False} | (metadata or {})
    config = config_class(
        d_in, width, metadata=sae_lens.saes.sae.SAEMetadata(**described), **settings
    )
    torch.manual_seed(seed)
    sae = sae_class(config)
    for name, weight in sae.named_parameters():
        weight.data = torch.randn_like(weight) * (d_in**-0.5 if weight.ndim > 1 else 0.2)
        if name.startswith("b_") or name == "threshold":
            weight.data *= scale
    if kind == "jumprelu":
        sae.threshold.data += 0.4 * scale
    return sae.requires_grad_(False)


def save_sae(
    folder, model=None, hook="model.layers.1", kind="jumprelu", *, metadata=None, **settings
):
    described = {"model_name": model, "hook_name": hook} | (metadata or {})
    make_sae(kind, metadata=described, **settings).save_model(folder)
    return str(folder)


def texts(count, seed=0, words=(8, 40)):
    """Runs of the calibration text's words, of many lengths."""
    pool = " ".join(calibration_texts()).split()
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(pool) - words[1], (count,), generator=generator).tolist()
    lengths = torch.randint(*words, (count,), generator=generator).tolist()
    return [
        " ".join(pool[start : start + length])
        for start, length in zip(starts, lengths, strict=True)
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
