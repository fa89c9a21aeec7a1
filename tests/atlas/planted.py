"""A corpus of planted topics, and a scripted model that knows them."""

import json
import re
from collections import Counter

import numpy as np

from chiscope.concepts.atlas.build import Inputs, build_atlas
from chiscope.concepts.atlas.work import Model, Work
from chiscope.concepts.language import asking
from chiscope.concepts.language.answers import Attempt, Cost, Topic
from chiscope.concepts.language.limits import Spending
from chiscope.concepts.language.questions import Answer, Choice
from chiscope.configs.atlas import Atlas
from chiscope.configs.language import Budget
from chiscope.store.folder import Folder
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS, Document, write_texts
from tests.atlas.annotators import save_encoder

TOPICS = {
    "cooking": "onions butter pan simmer",
    "football": "goal striker pitch referee",
    "astronomy": "planet orbit comet telescope",
    "gardening": "soil roses compost seedlings",
    "banking": "loan interest deposit vault",
    "sailing": "mast anchor harbour keel",
    "cars": "engine brakes tyres gearbox",
}
"""The words of each topic's documents. No tag and no label has any of them."""

SYNONYM = "automobiles"
"""The tagger's other word for cars. It shares no token with it, so k-means cannot join them."""

STEMS = [*TOPICS, SYNONYM]
CLASSES = dict(zip(TOPICS, "TGQSHVT", strict=True))
JUNK = [f"misc {word}" for word in ("one", "two", "three", "four", "five", "six")]
_ENDINGS = ("basics", "news", "tips", "ideas", "today", "guide")


def documents(count=140, seed=0):
    """Each is about one topic. Those that shout have another tone."""
    random = np.random.default_rng(seed)
    for index in range(count):
        words = random.choice(list(TOPICS.values())[index % len(TOPICS)].split(), 6)
        yield f"{index} {' '.join(words)}{' wow' * 2 * (index % 2)}"


def topic_of(text):
    return next((name for name, words in TOPICS.items() if set(words.split()) & _words(text)), None)


def _words(text):
    return set(re.findall("[a-z]+", text.lower()))


def _stems(text):
    return {"cars" if stem == SYNONYM else stem for stem in _words(text) & set(STEMS)}


def reply(text, fields):
    """The values for a question's text, and its fields' names and options. None is a refusal."""
    if "related" in fields:
        tags = json.loads(text[text.index('"') :]).split(", ")
        return {"related": 10 if len(_stems(text)) == 1 and all(map(_stems, tags)) else 2}
    if "relevance" in fields:
        passage, _, label = text.partition("\n")
        return {"relevance": 5 if topic_of(passage) in _stems(label) else 1}
    if "description" in fields:
        topic, word = min(_stems(text)), SYNONYM if SYNONYM in text else "vehicles"
        described = f"{topic} {topic} {word if topic == 'cars' else topic}"
        return {"topic": topic.title(), "description": described}
    if "class" in fields:
        wanted = CLASSES[min(_stems(text))]
        return {"class": next(option for option in fields["class"] if option.startswith(wanted))}
    if not (topic := topic_of(text)):
        return None
    number = int(re.search(r"\d+", text)[0])
    stem = SYNONYM if topic == "cars" and number % 2 else topic
    tags = [f"{stem.title()}-{stem} / {_ENDINGS[(number + i) % 6]}" for i in range(2)]
    values = {name: options[0] if options else [] for name, options in fields.items()}
    tone = "enthusiastic" if "wow" in text else "neutral"
    return values | {"topic": tags, "keywords": [JUNK[number % 6]], "tone": tone}


class Killed(BaseException):
    pass


class Scripted:
    """Answers go through the real store. `paid` counts how often each question was worked on."""

    rejection = ""

    def __init__(self, output, dies_at=()):
        self.folder, self.paid, self.dies_at = Folder(output), Counter(), set(dies_at)

    def model(self):
        def ask(name, questions):
            topic, spending = Topic(self.folder, "scripted", name), Spending(Budget(), Cost())
            return asking.ask(topic, questions, 1, self, spending)

        return Model("scripted", "scripted", ask)

    def __call__(self, requests, spending, store):
        attempts = []
        for question, _ in requests:
            fields = {f.name: f.options if isinstance(f, Choice) else () for f in question.fields}
            values = question.parse(reply(question.text, fields))
            attempts.append(Attempt(question.key, Answer(values, None if values else "refused")))
        for part in (attempts[: len(attempts) // 2], attempts[len(attempts) // 2 :]):
            self.paid.update(attempt.question for attempt in part)
            store(part)
            if fatal := self.dies_at & {field.name for field in requests[0].question.fields}:
                self.dies_at -= fatal
                raise Killed


def save_planted_encoder(folder):
    known = [*STEMS, *TOPICS.values(), *JUNK, *_ENDINGS, "wow vehicles"]
    return save_encoder(folder, known)


def settings_of(output, encoder, **changes):
    given = {
        "output": str(output),
        "domains": {"web": {"files": "unused"}},
        "encoder": encoder,
        "tagging": {"tokenizer": encoder},
        "clustering": {"embedder": encoder, "k": "auto", "sweep": [2, 24], "iterations": 10},
        "annotator": {"encoder_learning_rate": 0, "batch": 32, "min_steps": 60, "held_out": 0.3}
        | {"learning_rate": 0.02},
        "validation": {"chunks": 12},
    }
    for key, change in changes.items():
        given[key] = given.get(key, {}) | change if isinstance(change, dict) else change
    return given


def build(given, scripted=None, texts=None, work=None):
    """The whole pipeline in this process."""
    settings, folder = Atlas.model_validate(given), Folder(given["output"])
    texts = list(texts or documents())
    shards = [Shard("planted", a, min(a + 64, len(texts))) for a in range(0, len(texts), 64)]
    for shard in shards:
        own = range(shard.start, shard.stop)
        write_texts(folder, shard, [Document(str(i), texts[i]) for i in own])
    files = {"web": [(shard.file(TEXTS), len(shard)) for shard in shards]}
    model = (scripted or Scripted(given["output"])).model()
    return build_atlas(work or Work(folder), files, Inputs.of(settings), model, model, settings)
