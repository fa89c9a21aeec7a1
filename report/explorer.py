"""The data behind the table of all concepts, and behind the view of one."""

from collections import defaultdict
from typing import Any

import numpy as np

from chiscope.analysis.coverage import CLASSES
from chiscope.report.charts import PALETTE
from chiscope.report.labels import Labels
from chiscope.report.lists import LISTS
from chiscope.report.matches import matches_of
from chiscope.report.moved import fades
from chiscope.report.payload import Payload, Reference
from chiscope.report.series import steps_of
from chiscope.store.tables import Array, Results, Row

NEIGHBOURS = 5
_TWO_DECIMALS = ("r", "r_low", "r_high", "stays", "rerun_sd")
_NAME_COLUMNS = (
    *("source", "name", "description", "labelled_by", "failure"),
    *("windows", "quiz_set", "score", "unscored"),
)


def concept_data(results: Results, labels: Labels, payload: Payload) -> dict[str, Any]:
    """What templates/catalogue.js reads. Arrays have an entry per concept."""
    (neighbours, cosines), steps = neighbours_of(results), steps_of(results)
    return {
        "width": results.width,
        "classes": CLASSES,
        "lists": list(LISTS.items()),
        "steps": {
            "title": steps.axis.title,
            "log": steps.axis.log,
            "colours": PALETTE,
            "series": [
                {
                    "group": group,
                    "sets": list(map(results.sets.index, own)),
                    "x": list(own.values()),
                }
                for group, own in steps.series.items()
            ],
        },
        "first": next(iter(results.compared), results.reference),
        "sets": [_set(results, name, labels, payload) for name in results.sets],
        "family": payload.array(results.columns("family_members")["family"]),
        "labels": {
            "vocabulary": payload.json(labels.vocabulary),
            "given": payload.json({str(concept): text for concept, text in labels.given.items()}),
            "byModel": payload.json(sorted(labels.by_model)),
        },
        "details": {
            "shares": [_percents(labels.peaks[name].shares, payload) for name in results.sets],
            "neighbours": payload.array(neighbours),
            "cosines": _percents(cosines, payload),
            "names": payload.json(_names(results)),
            "library": payload.json(
                [[row["description"], row["taxonomy"]] for row in results.rows("library")]
            ),
            "matches": payload.json({str(c): each for c, each in matches_of(results).items()}),
        },
    }


def neighbours_of(results: Results) -> tuple[Array, Array]:
    """[concept, rank]: the nearest others in its family (−1 for none), and their cosines."""
    directions = results.dictionary.directions(results.run.folder)
    family = results.columns("family_members")["family"]
    shape = (results.width, NEIGHBOURS)
    neighbours, cosines = np.full(shape, -1), np.zeros(shape)
    for members in np.split(np.argsort(family, kind="stable"), np.cumsum(np.bincount(family))[:-1]):
        own = directions[members].astype(np.float32)
        alike = own @ own.T
        np.fill_diagonal(alike, -np.inf)
        count = min(NEIGHBOURS, len(members) - 1)
        nearest = np.argsort(-alike, kind="stable")[:, :count]
        neighbours[members, :count] = members[nearest]
        cosines[members, :count] = np.take_along_axis(alike, nearest, axis=1)
    return neighbours, cosines


def _names(results: Results) -> dict[str, list[Row]]:
    names = defaultdict(list)
    for row in results.rows("names"):
        names[str(row["concept"])].append({key: row[key] for key in _NAME_COLUMNS})
    return names


def _set(results: Results, name: str, labels: Labels, payload: Payload) -> dict[str, Any]:
    own = results.columns("chi", set=name, window="all")
    arrays = {
        "chi": own["chi"],
        "firing": own["firing_documents"],
        "tokens": labels.peaks[name].tokens,
    }
    if shifts := results.columns("concepts", set=name, view="all"):
        arrays |= {key: _as_shown(shifts[key], 2) for key in _TWO_DECIMALS}
        arrays |= {
            "chi": shifts["chi"],
            "q": _as_shown(np.where(shifts["q"] < 0.001, 0, shifts["q"]), 3),
            "moved": shifts["q"] < results.settings.false_discovery_rate,
            "class": shifts.codes("class", CLASSES),
            "fades": fades(results, name),
        }
    if scores := results.columns("performance", set=name):
        arrays["performance"] = scores["performance"]
    lists = {key: results.columns("lists", set=name, list=key)["concept"].tolist() for key in LISTS}
    columns = {key: payload.array(values) for key, values in arrays.items()}
    role = results.row("sets", set=name)["role"]
    return {"name": name, "role": role, "columns": columns | {"lists": payload.json(lists)}}


def _percents(shares: Array, payload: Payload) -> Reference:
    return payload.array(np.rint(100 * shares).astype(int))


def _as_shown(values: Array, decimals: int) -> Array:
    """The shortest binary fractions that still print the same. Their zero bits compress away."""
    steps = 2 ** (10**decimals).bit_length()
    return np.asarray(np.rint(np.round(values, decimals) * steps) / steps)
