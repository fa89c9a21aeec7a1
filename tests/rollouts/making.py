"""A tiny chat model, its prompts, and shards as someone else would write them."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from chiscope.configs.rollouts import Generation
from chiscope.rollouts.generation import WaveSampler
from chiscope.rollouts.seeds import SeedChooser
from chiscope.rollouts.waves import Wave
from chiscope.store.folder import Folder
from chiscope.store.rollouts import RolloutShard
from tests import tiny

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
"""vLLM's kernels take no smaller heads."""

TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<s>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"
)


def save_chat_model(folder, template=TEMPLATE, **settings):
    words = tiny.tokenizer(eos=tiny.TURN)
    words.chat_template = template
    return tiny.save_model(folder, words=words, eos_token_id=1, **SIZES | settings)


def as_prompt(*contents):
    """What the template makes of turns that alternate, written out by hand."""
    turns = (f"<s>{('user', 'assistant')[i % 2]}\n{c}<|im_end|>" for i, c in enumerate(contents))
    return "".join(turns) + "<s>assistant\n<think></think>"


def chats(path, count, seed=0):
    """A corpus of conversations, in each of which the user speaks twice."""
    texts = iter(tiny.texts(3 * count, seed, (2, 5)))
    rows = [
        {
            "id": f"chat-{i}",
            "conversation": [
                {"role": role, "content": f"{i} {next(texts)}"}
                for role in ("user", "assistant", "user")
            ],
        }
        for i in range(count)
    ]
    return {"files": tiny.write_jsonl(path, rows), "text": "conversation"}, rows


def foreign_shard(path, prompts, outputs, splits=None, meta=None, **changes):
    """Written with the safetensors library alone."""
    both = [[*prompt, *output] for prompt, output in zip(prompts, outputs, strict=True)]
    tensors = {
        "ids": np.concatenate(both).astype(np.int32),
        "offsets": np.cumsum([0, *map(len, both)]),
        "prompt_len": np.array(list(map(len, prompts)), np.int32),
        "seed_hash": np.random.default_rng(sum(both[0])).integers(-(2**63), 2**63, len(both)),
        "split_id": np.array(splits or [0] * len(both), np.int8),
        "out_logprob": np.zeros(sum(map(len, outputs)), np.float16),
    }
    tensors = {name: array for name, array in (tensors | changes).items() if array is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path, {"meta": json.dumps(meta or {})})
    return str(path)


def sample_wave(output, model, texts=(), shard_size=1000, **settings):
    """The shards of `chiscope rollouts`, made without Ray. A conversation is a list of turns."""
    folder, given = Folder(output), {"model": model, "documents": 12, "max_new_tokens": 24}
    if texts:
        given["prompts"] = tiny.write_jsonl(Path(output, "prompts.jsonl"), ["not read"])
    spec = Generation(**given | settings)
    wave, ledger = Wave.of(spec, folder, ())
    documents = [(text if isinstance(text, str) else json.dumps(text), None) for text in texts]
    count = SeedChooser(wave, ledger).store(folder, documents, lambda: shard_size)
    shards = wave.stored_seeds(folder).cover(wave.stream, count, shard_size)
    sampler = WaveSampler(wave, folder, torch.device("cpu"))
    sampler.pass_gates(shards)
    for shard in shards:
        sampler.store(shard)
    return [RolloutShard(folder.url(wave.file(shard, spec.documents))) for shard in shards]


def reports(output):
    return {path.stem: json.loads(path.read_text()) for path in Path(output).glob("gates/*/*")}
