"""How well scores rank each chunk's labels, and how they become probabilities.

A label that the tagger missed counts as wrong, so precision and PR-AUC are too low for every
method alike.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

Scores = NDArray[np.float32]
Truth = NDArray[np.bool_]

_CALIBRATED_ENTRIES = 1 << 24


def ranking_metrics(scores: Scores, truth: Truth) -> dict[str, float | None]:
    """PR-AUC is the mean over labels that occur, and the rest are means over labelled chunks."""
    occur, labelled = np.flatnonzero(truth.any(0)), truth.any(1)
    order = np.argsort(-scores[labelled], axis=1, kind="stable")[:, :10]
    hits, width = np.take_along_axis(truth[labelled], order, axis=1), truth.shape[1]
    areas = [average_precision_score(truth[:, label], scores[:, label]) for label in occur]
    recalls = hits.sum(1) / truth[labelled].sum(1)
    return {
        "chunks": int(labelled.sum()),
        "labels": len(occur),
        "pr_auc": float(np.mean(areas)),
        "precision_at_1": float(hits[:, 0].mean()),
        "precision_at_5": float(hits[:, :5].mean()) if width > 5 else None,
        "recall_at_10": float(recalls.mean()) if width > 10 else None,
    }


def calibration(logits: Scores, truth: Truth) -> tuple[float, float, float]:
    """Platt's slope and shift, and the probability that as many entries reach as are true.

    Sampled negatives and the PU loss leave logits on no particular scale. After this, a
    probability is the chance that the tagger would have given the label.
    """
    rows = max(1, _CALIBRATED_ENTRIES // truth.shape[1])
    x, y = logits[:rows].reshape(-1, 1).astype(np.float64), truth[:rows].ravel()
    if y.all() or not y.any():
        return 1, 0, 0.5
    fit = LogisticRegression().fit(x, y)
    slope, shift = float(fit.coef_[0, 0]), float(fit.intercept_[0])
    if slope <= 0:  # the head has learnt nothing, so it never fires
        return 0, shift, 1
    cut = np.quantile(x, 1 - y.mean())
    return slope, shift, float(1 / (1 + np.exp(-slope * cut - shift)))
