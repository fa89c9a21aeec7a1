"""Names one dictionary's concepts, tests the names, and returns the tables."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from chiscope.analysis.passes import Workers
from chiscope.concepts.language.questions import Answer, Ask
from chiscope.concepts.naming import checks, prompts, quizzes, themes
from chiscope.concepts.naming.draws import draw, quiz_key
from chiscope.concepts.naming.prompts import Label
from chiscope.concepts.naming.quizzes import NOT_ASKED, Score
from chiscope.concepts.naming.samples import Sample
from chiscope.concepts.naming.schemas import table_of
from chiscope.concepts.naming.selection import Name, Quiz, Selection
from chiscope.concepts.naming.windows import Windows
from chiscope.store.marks import Marker
from chiscope.store.tables import Row

_QUIZZES_AT_ONCE = 4096


class Means(NamedTuple):
    """What the stage works with."""

    namer: Ask
    scorer: Ask
    marker: Marker
    workers: Workers = Workers()


def name_concepts(selection: Selection, means: Means) -> dict[str, pa.Table]:
    """Names come first and quizzes last, so that a short budget buys what is read first."""
    stage = _Stage(selection, means)
    rows = {"family_names": stage.family_rows()} | stage.theme_rows()
    scores = stage.scores()
    names = {name: stage.name_row(name) for name in selection.names}
    for quiz in sorted(scores, key=lambda quiz: quiz == selection.own_quiz(quiz.name)):
        names[quiz.name] |= {"quiz_set": quiz.side} | scores[quiz]._asdict()
    scorer = {"scored_by": selection.settings.second.model}
    rows["names"] = sorted(names.values(), key=lambda row: row["concept"])
    rows["list_names"] = [
        names[name]
        | entry._asdict()
        | {"reused": name.source not in (entry.set, selection.reference)}
        for entry, name in selection.listed.items()
    ]
    rows["quizzes"] = [
        name._asdict() | {"quiz_set": side, "windows": size} | score._asdict() | scorer
        for (name, side, size), score in scores.items()
    ]
    rows["name_check"] = list(checks.check_rows(selection, scores))
    rows["name_check_summary"] = list(checks.check_summary_rows(selection, rows["name_check"]))
    rows["name_agreement"] = checks.agreement_rows(selection, scores)
    return {title: table_of(title, own) for title, own in rows.items()}


class _Stage:
    def __init__(self, selection: Selection, means: Means) -> None:
        self.selection, self.settings, self.means = selection, selection.settings, means
        results, width = selection.results, self.settings.window_tokens
        self.drawn = draw(selection, means.workers)
        self.windows = Windows(results.run.folder, results.dictionary, width, results.study["seed"])
        self.answers = self._ask_for_names()
        self.labels = {n: Label(**a.values) for n, a in self.answers.items() if a.values}

    def name_row(self, name: Name) -> Row:
        kind, windows = self.selection.kind(name.source), len(self.drawn.named[name].order)
        labelled = self._labelled(self.answers.get(name), "It never fires there.")
        return name._asdict() | labelled | {"kind": kind, "windows": windows}

    def family_rows(self) -> list[Row]:
        members = {
            family: [self.labels[name] for name in names if name in self.labels]
            for family, names in self.selection.families.items()
        }
        asked = {family: prompts.family(own) for family, own in members.items() if own}
        answers = dict(zip(asked, self.means.namer("names", list(asked.values())), strict=True))
        return [
            {"family": family, "concepts": len(own)}
            | self._labelled(answers.get(family), "No member has a name.")
            for family, own in members.items()
        ]

    def theme_rows(self) -> dict[str, list[Row]]:
        titles = ("themes", "theme_codes", "theme_shares", "theme_summary")
        rows: dict[str, list[Row]] = {title: [] for title in titles}
        coders = {"labelled_by": self.settings.model, "second_coder": self.settings.second.model}
        for scheme in themes.SCHEMES if self.settings.themes else ():
            coding = themes.code_themes(scheme, self.selection, self.labels, *self.means[:2])
            own = {"scheme": scheme} | coders
            rows["themes"] += [own | {"theme": a, "description": b} for a, b in coding.themes]
            rows["theme_codes"] += [
                own | name._asdict() | {"theme": first, "second_theme": second}
                for name, (first, second) in coding.codes.items()
            ]
            rows["theme_shares"] += themes.share_rows(coding, self.selection)
            rows["theme_summary"].append(own | coding.summary())
        return rows

    def scores(self) -> dict[Quiz, Score]:
        scores, possible = {}, []
        for quiz in self.selection.quizzes:
            fires = self.drawn.quizzed[quiz_key(quiz)].peak > 0
            reason = quizzes.obstacle(self.labels.get(quiz.name), fires, quiz.windows)
            scores[quiz] = Score(int(fires.sum()), int((~fires).sum()), unscored=reason)
            possible += [] if reason else [quiz]
        for start in range(0, len(possible), _QUIZZES_AT_ONCE):
            scores.update(self._take(possible[start : start + _QUIZZES_AT_ONCE]))
        return scores

    def _take(self, wave: list[Quiz]) -> Iterator[tuple[Quiz, Score]]:
        by_side: dict[str, dict[tuple[int, str, int], Sample]] = defaultdict(dict)
        for key in map(quiz_key, wave):
            by_side[key[1]][key] = self.drawn.quizzed[key]
        texts = {k: v for side in by_side.items() for k, v in self.windows.plain(*side).items()}
        asked = [quizzes.questions_of(self.labels[q.name], texts[quiz_key(q)]) for q in wave]
        answers = iter(self.means.scorer("quizzes", [each for own in asked for each in own]))
        for quiz, own in zip(wave, asked, strict=True):
            fires = self.drawn.quizzed[quiz_key(quiz)].peak > 0
            yield quiz, quizzes.score_of(fires, list(islice(answers, len(own))))

    def _ask_for_names(self) -> dict[Name, Answer]:
        by_source: dict[str, dict[Name, Sample]] = defaultdict(dict)
        for name, sample in self.drawn.named.items():
            by_source[name.source][name] = sample
        texts: dict[Name, list[str]] = {}
        for source, drawn in by_source.items():
            texts |= self.windows.marked(source, drawn, self.means.marker, self.settings.mark_share)
        asked = {name: prompts.naming(texts[name]) for name in self.selection.names if texts[name]}
        return dict(zip(asked, self.means.namer("names", list(asked.values())), strict=True))

    def _labelled(self, answer: Answer | None, if_unasked: str) -> Row:
        if answer is None:
            return {"failure": if_unasked}
        if answer.values:
            return answer.values | {"labelled_by": self.settings.model}
        return {
            "failure": f"The answer was {answer.failure.replace('_', ' ')}."
            if answer.failure
            else NOT_ASKED
        }
