"""The wall time of every command and of the Python interface, at one size and at ten times that.

    python -m benchmarks.commands CORPUS [--atlas OUTPUT]

CORPUS is JSON Lines with a field `text`, which gives 1,100 passages of 25 words. Each command
starts from nothing but downloaded models, in a process of its own.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pyarrow.json
import typer

SAE, MODEL, WORDS = "chiscope:smollm2-135m-l12", "HuggingFaceTB/SmolLM2-135M", 25


def passages(corpus, count):
    words = " ".join(pyarrow.json.read_json(corpus)["text"].to_pylist()).split()
    return [" ".join(words[i * WORDS : (i + 1) * WORDS]) for i in range(count)]


def commands(folder, texts, scale, atlas):
    """By title: the arguments of `python`, and the exit status that they should give."""

    def config(name, **settings):
        path = folder / f"{name}.yaml"
        path.write_text(json.dumps({"output": str(folder / name)} | settings))
        return str(path)

    def chiscope(*arguments, status=0):
        return ["-m", "chiscope", *arguments], status

    def python(call):
        return ["-c", f"from chiscope.store import Run; Run({output!r}).{call}"], 0

    files, pairs, output = str(folder / "texts.jsonl"), folder / "pairs.csv", str(folder / "run")
    Path(files).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    with pairs.open("w", newline="") as file:
        words = (text.split()[:2] for text in texts[: 4 * scale])
        rows = [(f"{a} and {b}", f"{b} and {a}") for a, b in words]
        csv.writer(file).writerows([("first", "second"), *rows])
    sets = {name: {"files": files, "documents": 50 * scale} for name in "ab"}
    study = config("run", sae=SAE, sets=sets)
    yield "`--help`", chiscope("--help")
    yield "`run`, with a wrong key", chiscope("run", study, "max_token=8", status=2)
    yield "`run`, with a missing file", chiscope("run", study, "sets.a.files=nowhere", status=2)
    yield "`plan`", chiscope("plan", study)
    yield "`run`: 100 documents", chiscope("run", study)
    yield "`run` again", chiscope("run", study)
    yield "`status`", chiscope("status", output)
    yield "`show`", chiscope("show", output, "1104")
    yield "`report`", chiscope("report", output)
    for call in ("table('concepts')", "documents('b')", "firings('b')"):
        yield f"`Run.{call.partition('(')[0]}`", python(call)
    sampling = {"model": MODEL, "documents": 16 * scale, "max_new_tokens": 32}
    yield "`rollouts`: 16 of 32 tokens", chiscope("rollouts", config("rollouts", **sampling))
    spans = config("pairs", rollouts=str(folder / "rollouts"), max_span=8)
    yield "`pairs` of those", chiscope("pairs", spans)
    training = {"model": MODEL, "hook": "model.layers.3", "latents": 1024, "k": 16}
    training |= {"batch_tokens": 256, "validation_tokens": 512, "loss_tokens": 512}
    training |= {"cap_tokens": 8192 * scale, "floor_tokens": 8192 * scale}
    corpus = {"files": files, "documents": 100 * scale}
    yield (
        "`train-sae`: 8,192 tokens",
        chiscope("train-sae", config("sae", corpus=corpus, **training)),
    )
    edits = {"top": 2, "steered": 1, "controls": 1, "strengths": [-0.25, 0.25]}
    steering = config("steer", sae=SAE, pairs=str(pairs), **edits)
    yield "`steer`: 4 pairs, 6 edits", chiscope("steer", steering)
    if atlas:
        annotation = config("annotate", atlas=atlas, sets={"a": corpus})
        yield "`annotate`: 100 documents", chiscope("annotate", annotation)


def main(corpus: str, atlas: str | None = None, only: str = ""):
    texts, seconds = passages(corpus, 1100), defaultdict(list)
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for title, (arguments, status) in commands(Path(folder), texts, scale, atlas):
                if only and not any(word in title for word in only.split(",")):
                    continue
                began = time.perf_counter()
                done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
                seconds[title].append(time.perf_counter() - began)
                assert done.returncode == status, done.stderr
                print(f"{scale}x {title}: {seconds[title][-1]:.2f} s", file=sys.stderr)
    print("| | seconds | at ten times the size |\n| --- | --- | --- |")
    for title, (small, large) in seconds.items():
        print(f"| {title} | {small:.1f} | {large:.1f} |")


if __name__ == "__main__":
    typer.run(main)
