"""Activations per second that reach the trainer, beside SAELens's `ActivationsStore`, in one run.

python -m benchmarks.training                 # Pythia-160m, the input of block 8
python -m benchmarks.training --model HuggingFaceTB/SmolLM2-135M --block 13

Every side starts from the same texts, tokenizes them, and delivers shuffled float32 batches.
"""

import argparse
import gc
import warnings
from functools import partial

import torch
from datasets import Dataset
from sae_lens import ActivationsStore
from sae_lens.load_model import load_model

from benchmarks.capture import DEVICE, ON_GPU, matrix_rate, seconds
from chiscope.capture.calibration import calibrate_hook
from chiscope.capture.devices import fast_dtypes, hardware
from chiscope.capture.tokens import DocumentTokenizer
from chiscope.capture.weights import blocks_path, skeleton
from chiscope.concepts.training.contexts import Contexts
from chiscope.concepts.training.feed import Feed, Source
from chiscope.configs.bundled import STANDARD_LIBRARY
from chiscope.configs.sets import Reading
from chiscope.store.checkpoints import find_model
from chiscope.store.corpus.listing import list_files
from chiscope.store.corpus.streams import InOrder, Survey

CONTEXT = 1024
BATCH, BUFFER, PROMPTS = (4096, 262_144, 32) if ON_GPU else (256, 4096, 2)


def texts_of(files, ref, tokens):
    """Documents of up to one context each, with a little over `tokens` in all."""
    tokenizer, texts, total = DocumentTokenizer(ref, CONTEXT, False), [], 0
    stream = InOrder(tuple(list_files([files]).files), Reading(), None, 1 << 16)
    for document, _ in stream.scan(Survey()):
        if len(ids := tokenizer([document.text])[0][0]):
            texts.append(tokenizer.backend.decode(ids.tolist()))
            if (total := total + len(ids)) > 1.01 * tokens:
                return texts
    raise SystemExit(f"{files} has only {total:,} tokens.")


def ours(ref, calibration, texts, tokens):
    """Two fills of the buffer or more, so no activation is used twice. Sinks do not count."""
    source = Source(ref, calibration, 5, DEVICE)
    tokenizer = DocumentTokenizer(ref, CONTEXT, False)

    def work():
        contexts = Contexts.of(tokenizer(texts)[0], CONTEXT, [])
        feed, batches = (
            Feed(source, contexts, BATCH, BUFFER, 0),
            int(0.99 * contexts.tokens) // BATCH,
        )
        assert feed.fills_per_epoch > 1
        return sum(len(next(feed)) for _ in range(batches))

    return work


def peer(ref, calibration, texts, tokens, *, kind, hook, autocast=False):
    """Its buffer is filled before the clock starts, and then takes in as much as it gives."""
    model = load_model(kind, ref.name, DEVICE, {"dtype": torch.float32}, hook_names=[hook])
    store = ActivationsStore(
        model,
        Dataset.from_dict({"text": texts * 8}),
        streaming=False,
        hook_name=hook,
        hook_head_index=None,
        context_size=CONTEXT,
        d_in=calibration.dimensions,
        n_sequences_in_buffer=BUFFER // CONTEXT,
        total_training_tokens=None,
        store_batch_size_prompts=PROMPTS,
        train_batch_size_tokens=BATCH,
        prepend_bos=False,
        normalize_activations="none",
        device=DEVICE,
        dtype="float32",
        autocast_lm=autocast,
    )
    next(store)
    return lambda: sum(len(next(store)) for _ in range(tokens // BATCH))


def rate(work, passes):
    """The best pass."""
    counts = []
    times = [seconds(lambda: counts.append(work())) for _ in range(passes)]
    return max(count / time for count, time in zip(counts, times, strict=True))


def show(name, value, own):
    print(f"{name:45}{value:12,.0f} tokens/s   chiscope is {own / value:.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--block", type=int, default=8, help="whose input is read")
    parser.add_argument("--files", default=STANDARD_LIBRARY)
    parser.add_argument("--buffers", type=int, default=2, help="how many are timed in a pass")
    parser.add_argument("--passes", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    ref, tokens = find_model(options.model), options.buffers * BUFFER
    outline, lens_hook = skeleton(ref), f"blocks.{options.block}.hook_resid_pre"
    path = blocks_path(outline)
    calibration = calibrate_hook(ref, lens_hook, CONTEXT, False, "auto", DEVICE)
    plain = partial(peer, kind="AutoModelForCausalLM", hook=f"{path}.{options.block - 1}")
    sides = {
        f"chiscope, {calibration.mode.dtype}": ours,
        "ActivationsStore, its default model class": partial(
            peer, kind="TransformerBridge", hook=lens_hook
        ),
        "ActivationsStore on transformers": plain,
    }
    if fast_dtypes(DEVICE):
        sides["ActivationsStore on transformers, autocast"] = partial(plain, autocast=True)
    texts, rates = texts_of(options.files, ref, tokens), []
    print(f"{options.model}, {lens_hook}, on {hardware(DEVICE)}")
    for name, side in sides.items():
        rates.append(rate(side(ref, calibration, texts, tokens), options.passes))
        show(name, rates[-1], rates[0])
        gc.collect()
    weights = sum(w.numel() for w in outline.get_submodule(path)[: options.block].parameters())
    operations = 2 * weights + options.block * 2 * CONTEXT * outline.config.hidden_size
    limit = matrix_rate(getattr(torch, calibration.mode.dtype)) / operations
    show("The matrix rate over FLOP per token", limit, rates[0])


if __name__ == "__main__":
    main()
