"""A model's preference between two texts, and what each concept does to it.

The preference is ln P(first) − ln P(second), in nats. Each text follows the token that the model
starts documents from, so that its first word is scored too.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from chiscope.capture.batches import group
from chiscope.capture.fit import SINK_RATIO
from chiscope.capture.saes import load_sae
from chiscope.capture.tokens import DocumentTokenizer
from chiscope.concepts.steering.pairs import Pair
from chiscope.concepts.steering.plan import find_sae_and_model
from chiscope.concepts.steering.site import Site
from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet
from chiscope.configs.steering import Edit
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.checkpoints import ModelRef, SaeRef
from chiscope.store.pretrained import load_model, positions

MAX_TOKENS = 1024
_BATCH_TOKENS = {"cpu": 512, "cuda": 2048}
"""Every token's logits are held, and for the ranking their gradients too."""


class _Rows(NamedTuple):
    pairs: list[int]
    ids: Tensor
    """[2 × pairs, T]: each pair's first text and then its second, padded on the right."""
    real: Tensor


class Experiment:
    def __init__(
        self,
        sae: SaeRef,
        model: ModelRef,
        pairs: Sequence[Pair | tuple[str, str]],
        *,
        prefix: str = "",
        device: torch.device | str = "cpu",
        precision: str = "float32",
        sink_ratio: float | None = SINK_RATIO,
        check_fit: bool = True,
    ) -> None:
        self.pairs, self.device = [Pair(*pair) for pair in pairs], torch.device(device)
        if not pairs or not all(text.strip() for pair in pairs for text in pair):
            raise UserError("An experiment needs at least one pair, and no text may be empty.")
        vocabulary = Vocabulary(model, RolloutSet(model=model.name, documents=1))
        loaded = load_model(model, dtype=getattr(torch, precision), device_map=self.device)
        room = min(MAX_TOKENS, positions(loaded.config) or MAX_TOKENS) - 1
        texts = [prefix + text for pair in self.pairs for text in pair]
        tokens, cut = DocumentTokenizer(model, room, prepend_bos=False)(texts)
        if any(cut):
            raise UserError(
                f"Pair {cut.index(True) // 2 + 1:,} has a text of over {room:,} tokens, with the "
                "prefix, which is the limit."
            )
        self._texts = [torch.tensor([vocabulary.start, *ids.tolist()]) for ids in tokens]
        self.site = Site(
            loaded, vocabulary.tokenizer, load_sae(sae), sink_ratio=sink_ratio, check_fit=check_fit
        )

    @classmethod
    def of(
        cls,
        sae: str,
        pairs: Sequence[Pair | tuple[str, str]],
        model: str | None = None,
        **options: Any,
    ) -> "Experiment":
        """By names, as in a config."""
        return cls(*find_sae_and_model(sae, model), pairs, **options)

    @torch.no_grad()
    def scores(self, *edits: Edit) -> pa.Table:
        """Each pair's `preference` under the edits, and the `nll` per token of its two texts."""
        preference, nll = np.empty((2, len(self.pairs)))
        with self.site.apply(edits):
            for rows in self._batches():
                first, second = self._log_probabilities(rows).cpu().numpy().T
                tokens = rows.real[:, 1:].sum(1).view(-1, 2).sum(1).cpu().numpy()
                preference[rows.pairs], nll[rows.pairs] = first - second, -(first + second) / tokens
        return pa.table({"preference": preference, "nll": nll})

    def estimates(self) -> pa.Table:
        """What ablating each concept would do to the preference, from one backward pass.

        To first order it is −Σ activation × (decoder row · gradient), over both texts' tokens.
        """
        width = self.site.sae.cfg.d_sae
        sums = torch.zeros(3, width, dtype=torch.float64, device=self.device)
        peak = torch.zeros(width, device=self.device)
        firing, token = torch.zeros(2, width, dtype=torch.long, device=self.device)
        decoder = self.site.rows(slice(None))
        for rows in self._batches():
            x, edited, gradient = self._gradient(rows)
            counted = (edited & rows.real.flatten())[:, None]
            latents, added = (each * counted for each in self.site.contributions(x))
            by_pair = (len(rows.pairs), -1, width)
            effects = -(added * (gradient @ decoder.T)).view(by_pair).sum(1).double()
            sums += torch.stack([effects, effects.square(), effects.abs()]).sum(1)
            firing += (latents != 0).view(by_pair).any(1).sum(0)
            highest, where = latents.max(0)
            token = torch.where(highest > peak, rows.ids.flatten()[where], token)
            peak = torch.maximum(peak, highest)
        mean, square, magnitude = (sums / len(self.pairs)).cpu().numpy()
        variance = np.maximum(square - mean**2, 0) / (len(self.pairs) - 1 or np.nan)
        decode, fired = self.site.tokenizer.decode, firing.cpu().numpy()
        tokens = [decode([i]) if n else None for i, n in zip(token.tolist(), fired, strict=True)]
        return pa.table(
            {
                "concept": np.arange(width, dtype=np.int32),
                "estimate": mean,
                "estimate_se": pa.array(np.sqrt(variance), from_pandas=True),
                "magnitude": magnitude,
                "firing_pairs": fired,
                "token": pa.array(tokens, pa.string()),
            }
        )

    def _gradient(self, rows: _Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The SAE's input, which tokens an edit reaches, and the preferences' gradient there."""
        seen: list[Tensor] = []

        def probe(x: Tensor, edited: Tensor) -> Tensor:
            seen.extend([x, edited, torch.zeros_like(x, requires_grad=True)])
            return seen[-1]

        with torch.enable_grad(), self.site.install(probe):
            first, second = self._log_probabilities(rows).T
            (gradient,) = torch.autograd.grad((first - second).sum(), seen[2])
        return seen[0], seen[1], gradient

    def _log_probabilities(self, rows: _Rows) -> Tensor:
        """[pairs, 2]. A causal model needs no mask for padding on the right."""
        logits = self.site.model(input_ids=rows.ids, use_cache=False).logits[:, :-1]
        following = rows.ids[:, 1:, None]
        each = logits.float().log_softmax(2).gather(2, following)[:, :, 0]
        sums: Tensor = each.double().where(rows.real[:, 1:], 0).sum(1).view(-1, 2)
        if not sums.isfinite().all():
            raise UserError("The model overflowed. Lower the strengths, or set precision=float32.")
        return sums

    def _batches(self) -> Iterator[_Rows]:
        pairs = list(zip(self._texts[::2], self._texts[1::2], strict=True))
        lengths = [2 * max(map(len, pair)) for pair in pairs]
        for members in group(lengths, _BATCH_TOKENS[self.device.type], "padded", MAX_TOKENS):
            texts = [text for index in members for text in pairs[index]]
            ids = pad_sequence(texts, batch_first=True, padding_value=-1).to(self.device)
            yield _Rows(members, ids.clamp(min=0), ids >= 0)
