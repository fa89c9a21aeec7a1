"""Tokens per second of rollouts and of pairs, each beside its peer, in one run.

python -m benchmarks.rollouts CHATS.jsonl                 # with vLLM installed: all three parts
python -m benchmarks.rollouts CHATS.jsonl --parts pairs
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from chiscope.capture.devices import hardware
from chiscope.capture.pairs import PairCapture, calibrate_layers
from chiscope.capture.spans import Pairing, carve
from chiscope.cluster.session import KEEP_FREED_MEMORY
from chiscope.configs.rollouts import Generation
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.generation import WaveSampler
from chiscope.rollouts.prompts import Prompt
from chiscope.rollouts.rendering import Renderer, origins
from chiscope.rollouts.seeds import SeedChooser
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.rollouts.waves import SEEDS, Wave
from chiscope.store.checkpoints import find_model
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.corpus.streams import InOrder, Survey
from chiscope.store.folder import Folder
from chiscope.store.rollouts import Conversation, RolloutShard, rollout_bytes

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
SHARD, IN_FLIGHT = (2048, 4) if ON_GPU else (64, 2)
"""As in an actor of `chiscope rollouts`."""

PEER_BATCH = 8
LONGEST = 256
"""Of a prompt, and of a stored answer. One outlier would make a padding peer many times slower."""


def timed(work):
    start = time.perf_counter()
    result = work()
    if ON_GPU:
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def read_chats(spec):
    """One conversation for each first turn, in a random order."""
    corpus = spec.prompt_corpus(1)
    files = CorpusDraw("chats", corpus, 1 << 16, 0).samplers[None].files
    texts = (each.text for each, _ in InOrder(tuple(files), corpus, None, 1 << 16).scan(Survey()))
    chats = list({str(origins(text, "chat")[:1]): text for text in texts}.values())
    renderer = Renderer(Vocabulary(find_model(spec.model), spec), spec)
    rendered = renderer([origins(text, "chat")[0] for text in chats])
    chats = [text for text, each in zip(chats, rendered, strict=True) if not each.skipped]
    return np.random.default_rng(0).permutation(chats).tolist()


def against_vllm(spec, chats, scale, scratch):
    """The product renders, hashes, samples with seeds and logprobs, judges and stores."""
    from vllm import SamplingParams

    spec = spec.model_copy(update={"documents": round(2.5 * SHARD * scale), "max_new_tokens": 24})
    folder = Folder(scratch)
    wave, ledger = Wave.of(spec, folder, ())
    chooser, sampler = SeedChooser(wave, ledger), WaveSampler(wave, folder, DEVICE)
    documents = [(text, None) for text in chats]
    count, choosing = timed(lambda: chooser.store(folder, documents, lambda: SHARD))
    shards = wave.stored_seeds(folder).cover(wave.stream, count, SHARD)
    _, gates = timed(lambda: sampler.pass_gates(shards))  # also the warm-up
    sampler._piloted.clear()
    llm, in_its_thread = sampler.engine.llm, sampler.engine._thread.submit

    stop = {"stop_token_ids": sampler.vocabulary.stop, "ignore_eos": True}
    bare = SamplingParams(max_tokens=spec.length, detokenize=False, **stop)
    ids = [row for s in shards for row in folder.read_parquet(s.file(SEEDS))["ids"].to_pylist()]
    prompts = [{"prompt_token_ids": row} for row in ids]
    in_its_thread(llm.reset_prefix_cache).result()
    outputs, peer = timed(
        lambda: in_its_thread(llm.generate, prompts, bare, use_tqdm=False).result()
    )
    peer_rate = sum(len(each.outputs[0].token_ids) for each in outputs) / peer

    in_its_thread(llm.reset_prefix_cache).result()
    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        _, ours = timed(lambda: list(threads.map(sampler.store, shards)))
    stored = (RolloutShard(folder.url(wave.file(shard, spec.documents))) for shard in shards)
    rate = sum(each.meta["counts"]["output_tokens"] for each in stored) / (ours + choosing)
    return {
        "engine": sampler.engine.name,
        "rollouts": count,
        "chiscope": rate,
        "bare vLLM": peer_rate,
        "ratio": rate / peer_rate,
        "seconds of the pilot and its gates": gates,
    }


@torch.inference_mode()
def against_generate(spec, chats, scale, scratch):
    """Both take all prompts as one batch. Only tokens up to a rollout's end count.

    A rollout also ends with its first line. Whole answers would nearly all reach so low a limit.
    """
    model, length = find_model(spec.model), 128
    vocabulary = Vocabulary(model, spec)
    rendered = Renderer(vocabulary, spec)([origins(text, "chat")[0] for text in chats])
    ids = [each.ids for each in rendered][: round(32 * scale)]
    stop = [*vocabulary.stop, vocabulary.tokenizer.encode("\n")[-1]]
    engine = open_engine("transformers", model, spec.max_prompt_tokens + length, DEVICE)
    engine.generate([Prompt(each, 4) for each in ids[:2]])
    prompts = [Prompt(each, length, seed, stop) for seed, each in enumerate(ids)]
    done, ours = timed(lambda: engine.generate(prompts))
    lengths = [len(each.ids) for each in done]

    inputs = vocabulary.tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    sampling |= {"max_new_tokens": length, "eos_token_id": stop}
    torch.manual_seed(0)
    outputs, peer = timed(lambda: engine.model.generate(**inputs.to(DEVICE), **sampling))
    ended = np.isin(outputs[:, inputs["input_ids"].shape[1] :].cpu(), stop)
    peer_rate = int((ended.cumsum(1) - ended == 0).sum()) / peer
    return {
        "rollouts": len(ids),
        "prompt tokens (least, median, most)": np.quantile(
            list(map(len, ids)), [0, 0.5, 1]
        ).tolist(),
        "new tokens (least, median, most)": np.quantile(lengths, [0, 0.5, 1]).tolist(),
        "chiscope": sum(lengths) / ours,
        "generate": peer_rate,
        "ratio": sum(lengths) / ours / peer_rate,
    }


@torch.no_grad()
def against_hidden_states(spec, chats, scale, scratch):
    """On the file's own first answers, in one precision. The peer does not run the model's head."""
    model = find_model(spec.model)
    vocabulary, conversations = Vocabulary(model, spec), []
    for index, text in enumerate(chats[: round(16 * scale)]):
        turns = origins(text, "chat")[0]
        ((prompt, _),) = Renderer(vocabulary, spec)([turns])
        answer = vocabulary.tokenizer.encode(json.loads(text)[len(turns) :][-1][1])[:LONGEST]
        conversations.append(Conversation(np.array(prompt + answer), len(prompt), index, 0))
    path = Path(scratch, "answers.safetensors")
    logprobs = [np.zeros(len(each.output)) for each in conversations]
    path.write_bytes(rollout_bytes(conversations, logprobs, {}))
    shard, tokens = RolloutShard(str(path)), sum(len(each.ids) for each in conversations)

    found = calibrate_layers(model, None, "auto", DEVICE)
    settings = (found[key] for key in ("layers", "width", "layout", "precision"))
    capture = PairCapture(Pairing(model, *settings, 16_384 if ON_GPU else 2048, 32, 0), DEVICE)
    capture(shard, [int(np.diff(shard.offsets).argmin())])
    (_, described), ours = timed(lambda: capture(shard, range(len(shard))))

    plain = AutoModelForCausalLM.from_pretrained(
        model.local_name(), revision=model.revision, dtype=found["precision"], device_map=DEVICE
    ).base_model

    def padded(conversations):
        for start in range(0, len(conversations), PEER_BATCH):
            batch = conversations[start : start + PEER_BATCH]
            rows = [torch.tensor(each.ids, device=DEVICE) for each in batch]
            ids, real = (
                pad_sequence(rows, True),
                pad_sequence(list(map(torch.ones_like, rows)), True),
            )
            states = plain(ids, real, output_hidden_states=True, use_cache=False).hidden_states
            for row, each in enumerate(batch):
                before = torch.tensor(carve(each, 32, 0).starts - 1)
                torch.stack(
                    [states[i + 1][row, before] for i in found["layers"]], 1
                ).bfloat16().cpu()

    padded([min(conversations, key=lambda each: len(each.ids))])
    _, peer = timed(lambda: padded(conversations))
    _, ordered = timed(lambda: padded(sorted(conversations, key=lambda each: len(each.ids))))
    return {
        "precision": found["precision"],
        "tokens": tokens,
        "pairs": described["counts"]["pairs"],
        "chiscope": tokens / ours,
        "padded": tokens / peer,
        "padded, sorted by length": tokens / ordered,
        "ratio": peer / ours,
        "ratio to sorted": ordered / ours,
    }


PARTS = {"pairs": against_hidden_states, "transformers": against_generate, "vllm": against_vllm}
"""vLLM comes last, since it keeps its memory."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="files of conversations")
    parser.add_argument("--text", default="conversation", help="their field")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the conversations")
    given = parser.parse_args()
    if not ON_GPU and not KEEP_FREED_MEMORY.items() <= os.environ.items():
        # The allocator's settings of a worker, for the peers too. They are read only at the start.
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)
    prompts = {"files": given.chats, "text": given.text}
    settings = {"engine": "vllm", "max_prompt_tokens": LONGEST, "gates": {"pilot": 8}}
    spec = Generation(model=given.model, documents=1, mode="chat", prompts=prompts, **settings)
    chats = read_chats(spec)
    print(hardware(DEVICE), flush=True)
    for name in (name for name in PARTS if name in given.parts):
        with tempfile.TemporaryDirectory() as scratch:
            print(name, json.dumps(PARTS[name](spec, chats, given.scale, scratch)), flush=True)


if __name__ == "__main__":
    main()
