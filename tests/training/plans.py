"""Tiny trainings, planned as the driver would."""

import torch

from chiscope.concepts.training.plan import TrainingPlan
from chiscope.configs.training import Recipe
from chiscope.store.checkpoints import find_model
from chiscope.store.shards import Shard
from chiscope.store.texts import Document, write_texts
from tests import tiny

CPU = torch.device("cpu")
TEXTS = [f"{i} {text}" for i, text in enumerate(tiny.texts(120))]
TINY = {
    "hook": "blocks.2.hook_resid_pre",
    "expansion": 4,
    "k": 8,
    "context": 48,
    "precision": "float32",
    "batch_tokens": 64,
    "buffer_tokens": 1024,
    "learning_rate": 5e-3,
    "dead_steps": 5,
    "validation_tokens": 400,
    "validate_every": 1280,
    "cap_tokens": 6400,
    "loss_tokens": 400,
}


def plan_of(folder, model, texts=TEXTS, *, seed=0, shard_size=50, **settings):
    documents = [each if isinstance(each, Document) else Document("", each) for each in texts]
    shards = [
        Shard("stream", start, min(start + shard_size, len(texts)))
        for start in range(0, len(texts), shard_size)
    ]
    for shard in shards:
        write_texts(folder, shard, documents[shard.start : shard.stop])
    recipe = Recipe(model=model, **TINY | settings)
    return TrainingPlan(find_model(model), recipe, tuple((s, len(s)) for s in shards), 4096, seed)
