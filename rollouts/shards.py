"""Samples one shard of rollouts, and stores it as text."""

import json
import math

import torch

from chiscope.configs.bundled import calibration_texts
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.prompts import Prompt
from chiscope.rollouts.settings import Rollouts
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.folder import Folder
from chiscope.store.pretrained import load_config, positions
from chiscope.store.shards import Shard
from chiscope.store.texts import Document, write_texts

_OTHER_TOKENIZER_MARGIN = 1.5
"""How two tokenizers compare varies with the text, by up to about this much."""


class RolloutSampler:
    def __init__(
        self, rollouts: Rollouts, engine: str, device: torch.device, gpus: int = 1
    ) -> None:
        self.rollouts = rollouts
        self.vocabulary = Vocabulary(rollouts.generator, rollouts.spec)
        self.length = rollout_length(rollouts, self.vocabulary)
        self.engine = open_engine(engine, rollouts.generator, self.length + 1, device, gpus)

    def sample(self, shard: Shard) -> list[Document]:
        """Every rollout of the shard. Empty ones are kept here, so that they can be counted."""
        indices = range(shard.start, shard.stop)
        start, stop = self.vocabulary.start, self.vocabulary.stop
        prompts = [Prompt([start], self.length, self.rollouts.seed_of(i), stop) for i in indices]
        sampled = [completion.ids for completion in self.engine.generate(prompts)]
        documents = []
        for index, ids in zip(indices, sampled, strict=True):
            ended = ids[-1] in stop
            generated = ids[:-1] if ended else ids
            text, retokenized = self.vocabulary.text(generated)
            document = Document(f"{self.rollouts.name}-{index}", text, cut_off=not ended)
            documents.append(document._replace(generated=generated, retokenized=retokenized))
        return documents

    def store(self, folder: Folder, shard: Shard) -> str:
        """Returns the engine's name."""
        vocabulary = self.vocabulary
        sampling = {
            "engine": self.engine.name,
            "length": self.length,
            "start": vocabulary.names([vocabulary.start])[0],
            "stop": vocabulary.names(vocabulary.stop),
        }
        write_texts(folder, shard, self.sample(shard), {"sampling": json.dumps(sampling)})
        return self.engine.name


def rollout_length(rollouts: Rollouts, vocabulary: Vocabulary) -> int:
    """Enough of the generator's tokens to fill `max_tokens` of the encoder's, if it can."""
    own = len(vocabulary.tokenizer.encode(" ".join(calibration_texts()), add_special_tokens=False))
    ratio = own / rollouts.encoder_text_tokens
    wanted = math.ceil(rollouts.max_tokens * (1 if ratio == 1 else ratio * _OTHER_TOKENIZER_MARGIN))
    limit = positions(load_config(rollouts.generator))
    return min(wanted, limit - 1) if limit else wanted
