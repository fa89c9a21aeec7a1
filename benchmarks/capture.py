"""Tokens per second of capture, beside the peers and the hardware's limit, in one run.

python -m benchmarks.capture                  # SmolLM2-135M with the demo SAE
python -m benchmarks.capture --all            # on a GPU: every shape
python -m benchmarks.capture --shape pythia-160m --max-tokens 300
"""

import argparse
import gc
import json
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

from benchmarks import peers, shapes
from chiscope.capture.devices import fast_dtypes, hardware
from chiscope.capture.replica import LocalReplica
from chiscope.capture.saes import load_sae
from chiscope.capture.shards import ShardCapture
from chiscope.cluster.progress import Progress
from chiscope.cluster.study import run_study
from chiscope.configs.study import Study
from chiscope.store.checkpoints import find_sae
from tests.capturing import plan_of, with_mode

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"


def seconds(work):
    start = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def rate(work, documents, passes=2):
    """The best pass, after a warm-up."""
    work(documents if ON_GPU else documents[:4])
    best = min(seconds(partial(work, documents)) for _ in range(passes))
    return sum(map(len, documents)) / best


def matrix_rate(dtype):
    size, repeats = (8192, 300) if ON_GPU else (2048, 4)
    matrix = torch.randn(size, size, device=DEVICE).to(dtype)
    times = [seconds(lambda: [(matrix @ matrix.T).shape for _ in range(repeats)]) for _ in range(4)]
    return 2 * size**3 * repeats / min(times[1:])


def peer_rates(model, sae, block, documents):
    """In bfloat16, and also in float32 on a CPU that only emulates bfloat16."""
    rates, few = {}, documents[: len(documents) // 8]
    batches = np.arange(len(documents)) // peers.BATCH
    fewer = [ids for ids, i in zip(sorted(documents, key=len), batches, strict=True) if i % 3 == 1]
    if is_emulated := not fast_dtypes(DEVICE):
        model.float()
        rates["card recipe, float32"] = rate(partial(peers.card_recipe, model, sae, block), few)
        rates["batched peer, float32"] = rate(partial(peers.batched, model, sae, block), documents)
    model.bfloat16()
    some, passes = (fewer, 1) if is_emulated else (documents, 2)
    rates["card recipe"] = rate(partial(peers.card_recipe, model, sae, block), few, passes)
    rates["batched peer"] = rate(partial(peers.batched, model, sae, block), some, passes)
    rates["tuned peer"] = rate(partial(peers.batched, model, peers.tuned(sae), block), some, passes)
    return rates


def own_rate(plan, documents, nll=False):
    """From tokens in memory to sparse firings on the host."""
    free_memory()
    plan = replace(plan, nll=nll)
    capture = ShardCapture(plan, LocalReplica(plan, DEVICE))
    return rate(lambda tokens: capture.run(tokens, {nll: np.arange(len(tokens))}), documents)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


class Clock(Progress):
    """When each shard was committed."""

    def __init__(self):
        self.commits = []

    @contextmanager
    def stage(self, title, total=None, unit=""):
        def advance(documents):
            if title == "Capturing":
                self.commits.append((time.perf_counter(), documents))

        yield advance


def whole_run(folder, texts, **settings):
    """Tokens per second between the first and last commit, and of the command; bytes per entry."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with pa.output_stream(folder / "corpus.jsonl.zst") as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    sets = {"corpus": {"files": str(folder / "corpus.jsonl.zst")}}
    settings |= {"output": str(folder / "run"), "sets": sets, "held_out": 1e-9, "check_fit": False}
    clock, start = Clock(), time.perf_counter()
    counts = run_study(Study.model_validate(settings), clock).table("sets").to_pylist()[0]
    total, (times, documents) = time.perf_counter() - start, np.transpose(clock.commits)
    tokens = counts["tokens"] + counts["sinks"]
    files = list(folder.glob("run/records/*/*/*"))
    entries = sum(len(pq.read_table(f)["concept"].combine_chunks().values) for f in files)
    sustained = tokens * documents[1:].sum() / documents.sum() / (times[-1] - times[0])
    return sustained, tokens / total, sum(f.stat().st_size for f in files) / entries


def measure(name, shape, folder):
    model_name = shapes.save_model(shape, folder / "model", DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    dtype = torch.bfloat16 if fast_dtypes(DEVICE) else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(DEVICE)
    longest, flop_rate = shape.max_tokens, matrix_rate(dtype)
    draw = partial(shapes.documents_of, tokenizer, longest=longest)
    cost = shapes.flop_per_token(model, shape.block + 1, draw(500, 0.8 * longest), shape.latents)
    # Whole batches for the peers, and a few seconds at the limit.
    count = 48 * max(1, round((2 if ON_GPU else 8) * flop_rate / cost / (0.7 * longest) / 48))
    documents, short = draw(count, 0.8 * longest), draw(count * longest // 90, 44)
    outputs = shape.latents + model.config.vocab_size
    nll_cost = shapes.flop_per_token(model, model.config.num_hidden_layers, documents, outputs)
    saes = [
        shapes.save_sae(shape, k, folder / k, model, documents[:8]) for k in ("jumprelu", "topk")
    ]
    others = peer_rates(model, load_sae(find_sae(saes[0])).to(DEVICE), shape.block, documents)
    del model

    # Random weights say nothing about rounding, so they run in the type that real ones do.
    precision = "bfloat16" if ON_GPU and shape.config else "auto"
    settings = {"max_tokens": longest, "precision": precision, "window": 256, "sink_ratio": 5}
    plan, top_k = (plan_of(model_name, sae, device=DEVICE, **settings) for sae in saes)
    ours, limit = own_rate(plan, documents), flop_rate / cost
    print(f"\n{name}, {longest} tokens, {plan.mode.dtype}, {plan.mode.layout}; {hardware(DEVICE)}")
    show("chiscope", ours, f"{ours / limit:.0%} of the limit")
    show("limit", limit, f"{flop_rate / 1e12:.3g} TFLOP/s")
    for peer, theirs in others.items():
        show(peer, theirs, f"chiscope is {ours / theirs:.2f}×")
    if ON_GPU and torch.cuda.get_device_capability() >= (8, 9):
        float8 = own_rate(with_mode(plan, float8=True), documents)
        show("float8", float8, f"{float8 / others['tuned peer']:.2f}× the tuned peer")
    for label, each in {
        "short documents": own_rate(plan, short),
        "TopK": own_rate(top_k, documents),
    }.items():
        show(label, each, f"{each / ours:.0%} of chiscope")
    nll = own_rate(plan, documents[: count // 2], nll=True)
    show("with NLL", nll, f"{nll * nll_cost / flop_rate:.0%} of its limit")
    free_memory()
    texts = tokenizer.batch_decode(draw(count * (24 if ON_GPU else 8), 0.8 * longest, seed=1))
    sustained, overall, size = whole_run(
        folder / "study", texts, model=model_name, sae=saes[0], **settings
    )
    show("chiscope run, sustained", sustained, f"{sustained / ours:.0%} of chiscope")
    show("chiscope run, start to end", overall, f"{size:.2f} bytes per entry")


def show(label, tokens_per_second, remark):
    print(f"  {label:<28}{tokens_per_second:>12,.0f} tokens/s   {remark}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="smollm2-135m")
    parser.add_argument("--all", action="store_true", help="every shape with random weights")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--latents", type=int, help="for a shape with random weights")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    changes = {key: value for key in ("max_tokens", "latents") if (value := getattr(options, key))}
    for name in (
        [n for n, s in shapes.SHAPES.items() if s.config] if options.all else [options.shape]
    ):
        measure(name, shapes.SHAPES[name]._replace(**changes), options.folder.resolve() / name)


if __name__ == "__main__":
    main()
