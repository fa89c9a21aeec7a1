"""What naming will cost, and what it did."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from chiscope.concepts.language.answers import Cost, Topic
from chiscope.concepts.language.chat import usual_tokens
from chiscope.concepts.language.questions import Answer
from chiscope.concepts.naming import prompts
from chiscope.concepts.naming.draws import PER_PROMPT, quiz_key
from chiscope.concepts.naming.prompts import Label
from chiscope.concepts.naming.quizzes import FEWEST_WINDOWS
from chiscope.concepts.naming.selection import FAMILY_MEMBERS, MOVED_FAMILIES, Selection
from chiscope.concepts.naming.themes import SCHEMES
from chiscope.configs.analysis import Analysis
from chiscope.configs.naming import Naming
from chiscope.store.tables import Row

_TOKEN = "word"
_LABEL = Label(_TOKEN * 16, _TOKEN * 48)


class Workload(NamedTuple):
    names: int
    quiz_windows: int
    coded: int

    def cost(self, settings: Naming) -> Cost:
        """If every first answer is of use, and a model spends no tokens on reasoning."""
        window = _TOKEN * settings.window_tokens
        questions = (
            (self.names, prompts.naming([window] * settings.windows)),
            (-(-self.quiz_windows // PER_PROMPT), prompts.quiz(_LABEL, [window] * PER_PROMPT)),
            (2 * self.coded, prompts.coding(_LABEL, [Label(_TOKEN * 3, _LABEL.name)] * 11)),
        )
        requests = sum(count for count, _ in questions)
        return Cost(requests, sum(count * usual_tokens(each) for count, each in questions))


def selected_work(selection: Selection) -> Workload:
    """Once the statistics are known. A quiz counts as far as its side has documents for it."""
    firing, longest = selection.firing, Counter[object]()
    sizes = {row["set"]: row["documents"] for row in selection.results.rows("sets")}
    for quiz in selection.quizzes:
        concept, side, size = quiz_key(quiz)
        seen = selection.settings.windows * (side == quiz.name.source)
        own = (
            min(size, firing[side][concept] - seen),
            min(size, sizes[side] - firing[side][concept]),
        )
        if min(own) >= min(size, FEWEST_WINDOWS):
            longest[quiz[:2]] = max(longest[quiz[:2]], int(sum(own)))
    names = sum(bool(firing[source][concept]) for concept, source in selection.names)
    coded = {name for entry, name in selection.listed.items() if _is_coded(entry.list)}
    themes = len(coded) * selection.settings.themes
    return Workload(names + len(selection.families), longest.total(), themes)


def most_work(settings: Naming, analysis: Analysis, sets: int, width: int) -> Workload:
    """Before that: every list is taken to be full, and no name to be reused."""

    def length(title: str) -> int:
        usual = analysis.top_concepts if title.startswith(("mass", "most", "least")) else None
        usual = usual or {"controls": analysis.controls, "silent": width}.get(title)
        usual = usual or (
            analysis.random_concepts if _is_coded(title) else analysis.extreme_concepts
        )
        return min(usual, settings.list_length)

    families = 2 * MOVED_FAMILIES * sets if settings.families == "moved" else len(settings.families)
    shown = min(sum(map(length, settings.lists)), width) * sets + families * FAMILY_MEMBERS
    shown += width if settings.concepts == "all" else len(settings.concepts)
    checks = settings.check_entries * sets
    movers = (2 * length("mass_gain") + length("controls")) * sets * settings.agreement
    quizzes = (shown * settings.score + 7 * movers) * settings.quiz_windows
    coded = sum(length(title) for title in settings.lists if _is_coded(title)) * sets
    windows = 2 * (quizzes + 2 * checks * settings.check_windows)
    return Workload(shown + families + 2 * checks + 3 * movers, windows, coded * settings.themes)


def cost_row(topic: Topic, answers: Mapping[int, Answer]) -> Row:
    """Every stored attempt at these questions, which are given by their keys."""
    attempts = [attempt for key in answers for attempt in topic.attempts.get(key, ())]
    failures = Counter(each.answer.failure for each in attempts if not each.answer.values)
    return {
        "questions": len(answers),
        "answered": sum(bool(answer.values) for answer in answers.values()),
        "not_asked": sum(not any(answer) for answer in answers.values()),
        "requests": len(attempts),
        "refused": failures["refused"],
        "cut_off": failures["cut_off"],
        "malformed": failures["malformed"],
        "timed_out": failures[None],
        "rejected": sum(answer.failure == "rejected" for answer in answers.values()),
        "tokens": sum(attempt.tokens for attempt in attempts),
    }


def _is_coded(title: str) -> bool:
    return any(title in lists for lists in SCHEMES.values())
