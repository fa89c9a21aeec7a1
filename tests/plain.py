"""The plain reference: one document at a time, `transformers` and `sae.encode` in float32.

It shares no code with chiscope.
"""

import numpy as np
import torch
from sae_lens import SAE
from transformers import AutoModelForCausalLM, AutoTokenizer


class Plain:
    def __init__(self, model, sae, state, max_tokens, *, bos=False, sink_ratio=None):
        """`state` is an index into `hidden_states`, or a function of the model and the ids."""
        self.model = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager"
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.sae = SAE.load_from_disk(sae, dtype="float32")
        self.state, self.max_tokens, self.bos, self.sink_ratio = (
            state,
            max_tokens,
            int(bos),
            sink_ratio,
        )

    def ids(self, text):
        own = self.tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor([([self.tokenizer.bos_token_id] * self.bos + own)[: self.max_tokens]])

    @torch.no_grad()
    def activations(self, text):
        ids = self.ids(text)
        if callable(self.state):
            return self.state(self.model, ids)[0]
        return self.model.base_model(ids, output_hidden_states=True).hidden_states[self.state][0]

    @torch.no_grad()
    def latents(self, texts):
        """Per document: [tokens, concepts], and which tokens are counted."""
        states = [self.activations(text) for text in texts]
        median = torch.cat(states).norm(dim=1).median()
        for state in states:
            counted = state.norm(dim=1) <= (self.sink_ratio or np.inf) * median
            counted[: self.bos] = False
            yield self.sae.encode(state[None])[0].numpy(), counted.numpy()

    def means(self, texts):
        """s(c, d), with a row per document."""
        return np.stack([latents[counted].mean(0) for latents, counted in self.latents(texts)])

    @torch.no_grad()
    def nll(self, texts):
        losses = []
        for ids in map(self.ids, texts):
            logits = self.model(ids).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item())
        return np.array(losses)


def chi(means):
    return means.sum(0, dtype=np.float64) / means.sum(0, dtype=np.float64).mean()


def log_errors(ours, plain):
    """|Δ ln χ| of every concept that fires on either side. Firing on one alone is a huge error."""
    fired = (ours > 0) | (plain > 0)
    return np.abs(np.log(np.maximum(ours[fired], 1e-30) / np.maximum(plain[fired], 1e-30)))
