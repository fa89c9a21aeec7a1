"""Calibrates and captures in the test's own process, as a worker would."""

from dataclasses import replace

import numpy as np
import torch

from chiscope.capture.calibration import calibrate
from chiscope.capture.replica import LocalReplica
from chiscope.capture.settings import Dictionary, Pass, Request
from chiscope.capture.shards import ShardCapture
from chiscope.store.checkpoints import find_model, find_sae
from chiscope.store.records import firings_of
from chiscope.store.texts import Document, texts_table

CPU = torch.device("cpu")


def plan_of(
    model, *saes, max_tokens=64, precision="float32", window=16, sink_ratio=None, device=CPU
):
    found = find_model(model)
    dictionaries = []
    for sae in map(find_sae, saes):
        request = Request(found, sae, max_tokens, True, precision)
        dictionaries.append(Dictionary(sae, calibrate(request, device).calibration))
    return Pass(found, dictionaries[0].calibration.mode, tuple(dictionaries), window, sink_ratio)


def with_mode(plan, **changes):
    return replace(plan, mode=replace(plan.mode, **changes))


class Captured:
    def __init__(self, plan, texts, *, nll=False, device=CPU, replica=None):
        capture = ShardCapture(plan, replica or LocalReplica(plan, device))
        documents = texts_table([Document(str(i), text) for i, text in enumerate(texts)])
        records, measured = capture.capture(documents, nll)
        self.tables = [table.sort_by("index") for table in records]
        self.widths = [dictionary.calibration.width for dictionary in plan.dictionaries]
        self.nll = measured["nll"].to_numpy()

    def means(self, sae=0):
        return firings_of(self.tables[sae]).by_document(self.widths[sae]).toarray()

    def column(self, name):
        return self.tables[0][name].to_pylist()


def assert_same_means(ours, expected, tolerance=1e-3):
    """Rounding may move a value across its threshold, so a few entries may differ by more."""
    assert ours.shape == expected.shape
    assert (expected > 0).mean() > 0.02
    assert np.isclose(ours, expected, rtol=tolerance, atol=0).mean() > 0.995
    assert np.abs(ours - expected).sum() < tolerance * expected.sum()
