"""Puts a trained SAE under the name that the user gave it, with the plot of its training."""

from collections.abc import Iterator
from typing import Any

import orjson

from chiscope.concepts.training.plan import CONFIG, HISTORY, META, PLOT, WEIGHTS, TrainingPlan
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder

_FILES = (WEIGHTS, HISTORY, META, f"{PLOT}.png", f"{PLOT}.svg", CONFIG)


def check_place(folder: Folder, name: str) -> None:
    """Refuses a folder with an SAE that was not trained here, and so is stored nowhere else."""
    if not (folder.exists(f"{name}/{CONFIG}") or folder.exists(f"{name}/{WEIGHTS}")):
        return
    if not _published(folder, name):
        raise UserError(
            f"{folder.url(name)} holds an SAE that chiscope did not train. Move it, or choose "
            "another name under `saes`."
        )


def publish(folder: Folder, plan: TrainingPlan, name: str) -> None:
    """`cfg.json` goes first and comes back last, so SAELens never loads a mix of two SAEs.

    An SAE that is in place is left alone: studies know a large file by its time.
    """
    is_whole = all(folder.exists(f"{name}/{file}") for file in _FILES)
    if is_whole and _published(folder, name) == plan.fingerprint:
        return
    folder.remove(f"{name}/{CONFIG}")
    for file in (META, HISTORY, WEIGHTS):
        folder.write(f"{name}/{file}", folder.read(plan.trained_file(file)))
    history = folder.read_json(plan.trained_file(HISTORY))["history"]
    for extension, content in _plot(name, history, plan.recipe.floor_tokens):
        folder.write(f"{name}/{PLOT}.{extension}", content)
    folder.write(f"{name}/{CONFIG}", folder.read(plan.trained_file(CONFIG)))


def _published(folder: Folder, name: str) -> str | None:
    """The fingerprint of the training whose files are there, or are being put there."""
    try:
        if folder.exists(f"{name}/{CONFIG}"):
            found = orjson.loads(folder.read(f"{name}/{CONFIG}"))["metadata"]["chiscope_training"]
        else:
            found = folder.read_json(f"{name}/{META}")["fingerprint"]
    except (UserError, ValueError, KeyError, TypeError):
        return None
    return str(found)


def _plot(name: str, history: list[dict[str, Any]], floor: int) -> Iterator[tuple[str, bytes]]:
    from chiscope.report.blocks import Figure
    from chiscope.report.charts import Axis, Chart, Points, Rule
    from chiscope.report.static import image_files

    millions = [each["tokens"] / 1e6 for each in history]
    rules = [Rule("x", floor / 1e6)] if 0 < floor <= history[-1]["tokens"] else []
    titles = {
        "explained_variance": "Explained variance",
        "l0": "L0",
        "dead_latents": "Dead latents",
    }
    charts = [
        Chart(
            title,
            Axis("million tokens trained"),
            Axis(),
            [Points(millions, [each[key] for each in history], joined=True)],
            rules,
        )
        for key, title in titles.items()
    ]
    return image_files(Figure(f"{name} on held-out text", "", {"": charts}))
