"""Through both SDKs, nothing stored is lost or asked again, whatever the server does."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from pydantic import ValidationError

from chiscope.cluster.asking import Asker
from chiscope.cluster.job import Job
from chiscope.concepts.language import endpoint
from chiscope.concepts.language.answers import Topic, spent
from chiscope.concepts.language.asking import identity_of
from chiscope.concepts.language.limits import BudgetSpent
from chiscope.concepts.language.questions import Question, Text
from chiscope.configs.cluster import Cluster
from chiscope.configs.errors import UserError
from chiscope.configs.language import Budget, LanguageModel
from chiscope.store.folder import Folder
from tests.endpoints import Server
from tests.servers import wait_for
from tests.studies import ROOT

APIS = pytest.mark.parametrize("api", ["openai", "anthropic"])


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0.001)


def questions(count):
    return [Question("Repeat.", str(i), (Text("echo", "The text."),)) for i in range(count)]


def echo(text, schema):
    return {"echo": text}


def ask(folder, url, count, budget=None, **settings):
    with Job(str(folder), Cluster()) as job:
        model = LanguageModel(model="m", endpoint=url, **settings)
        return Asker(job, model, Budget(**budget or {}))("echoes", questions(count))


def stored(folder):
    return Topic(
        Folder(folder), identity_of(LanguageModel(model="m", endpoint="http://a")), "echoes"
    )


def echoes(answers):
    return [answer.values and answer.values["echo"] for answer in answers]


@APIS
def test_faults_and_bad_answers_are_retried_and_nothing_is_asked_twice(tmp_path, api):
    faults = [429, 500, 529, "hang", "cut_off", "refused", "malformed", None]
    with Server(echo, lambda text, earlier: None if earlier else faults[int(text) % 8]) as server:
        answers = ask(tmp_path, server.url, 16, api=api, timeout=1.5)
        assert echoes(answers) == list(map(str, range(16)))
        assert server.asked == {str(i): 1 if i % 8 == 7 else 2 for i in range(16)}
        assert ask(tmp_path, server.url, 17, api=api)[:16] == answers
        assert server.asked.total() == 32
    failures = Counter(a.answer.failure for own in stored(tmp_path).attempts.values() for a in own)
    assert [failures[why] for why in ("cut_off", "refused", "malformed")] == [2, 2, 2]
    assert "Sure!" in {a.reply for own in stored(tmp_path).attempts.values() for a in own}
    assert spent(Folder(tmp_path)).requests == 17 + 6 + 2


@APIS
def test_an_answer_that_never_comes_is_not_guessed(tmp_path, api):
    with Server(
        echo, lambda text, _: {"0": "refused", "1": "cut_off", "2": 400}.get(text)
    ) as server:
        for _ in range(2):
            answers = ask(tmp_path, server.url, 4, api=api)
            assert [each.failure for each in answers] == ["refused", "cut_off", "rejected", None]
            assert echoes(answers) == [None, None, None, "3"]
    assert server.asked == {"0": 3, "1": 3, "2": 2, "3": 1}
    rooms = [b["max_tokens"] for _, _, b in server.requests if b["messages"][-1]["content"] == "1"]
    assert rooms == [rooms[0], 2 * rooms[0], 4 * rooms[0]]


@APIS
def test_a_kill_midway_loses_and_repeats_nothing_stored(tmp_path, api):
    with Server(echo, latency=0.05) as server:
        call = f"ask({str(tmp_path)!r}, {server.url!r}, 300, api={api!r}, concurrency=4)"
        code = f"from tests.language.test_endpoints import ask; {call}"
        with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as driver:
            wait_for(lambda: spent(Folder(tmp_path)).requests >= 20)
            driver.kill()
        topic = stored(tmp_path)
        kept = [each.text for each in questions(300) if topic.answer(each).values]
        assert 20 <= len(kept) < 300
        server.latency = 0
        assert echoes(ask(tmp_path, server.url, 300, api=api)) == list(map(str, range(300)))
    assert {server.asked[text] for text in kept} == {1}


def test_a_crash_while_files_are_merged_counts_no_attempt_twice(tmp_path, monkeypatch):
    with Server(echo, lambda *_: "refused") as server:
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "remove", lambda *_: None)
            ask(tmp_path, server.url, 3, attempts=2)
        ask(tmp_path, server.url, 3, attempts=3)
    assert server.asked == dict.fromkeys("012", 3)


@pytest.mark.parametrize("budget", [{"requests": 10}, {"tokens": 3000}])
def test_the_budget_holds_over_reruns_and_is_nearly_used(tmp_path, budget):
    with Server(echo, latency=0.01) as server:
        for _ in range(2):
            with pytest.raises(BudgetSpent, match="raise `budget`"):
                ask(tmp_path, server.url, 40, budget)
        assert spent(Folder(tmp_path)) == (server.asked.total(), server.tokens)
        assert server.asked.total() == 10 if "requests" in budget else 1800 < server.tokens <= 3000
        assert None not in echoes(ask(tmp_path, server.url, 40))
    assert set(server.asked.values()) == {1}


def test_requests_keep_within_the_limits(tmp_path):
    with Server(echo, latency=0.2) as server:
        ask(tmp_path / "a", server.url, 9, concurrency=3)
        assert server.most_under_way == 3
    for limit in ({"requests_per_minute": 600}, {"tokens_per_minute": 600 * 60}):
        with Server(echo) as server:
            ask(tmp_path / next(iter(limit)), server.url, 8, **limit)
        assert np.ptp([moment for moment, _, _ in server.requests]) > 0.4


@APIS
def test_a_key_goes_only_where_it_was_meant_and_is_never_stored(tmp_path, monkeypatch, api):
    monkeypatch.setenv("OPENAI_API_KEY", "provider-secret")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "provider-secret")
    monkeypatch.setenv("CHISCOPE_API_KEY", "own-secret")
    with (
        Server(echo, lambda *_: 401) as server,
        pytest.raises(UserError, match="Check the key in CHISCOPE_API_KEY"),
    ):
        ask(tmp_path, server.url, 1, api=api)
    assert "own-secret" in str(server.requests)
    assert "provider-secret" not in str(server.requests)
    assert not [f for f in tmp_path.rglob("*.*") if b"secret" in f.read_bytes()]


@APIS
@pytest.mark.parametrize(
    ("status", "message"),
    [(404, "Check `endpoint`"), (307, "Check `endpoint`"), (400, "Every request is rejected")],
)
def test_a_wrong_endpoint_stops_the_stage_early(tmp_path, api, status, message):
    with Server(echo, lambda *_: status, 0.01) as server, pytest.raises(UserError, match=message):
        ask(tmp_path, server.url, 500, api=api, concurrency=2)
    assert server.asked.total() < 100
    assert max(server.asked.values()) == 1


def test_a_server_that_is_not_there_is_said_so(tmp_path):
    with Server(echo) as server:
        pass
    with pytest.raises(UserError, match=r"Connection error.*after 3 tries"):
        ask(tmp_path, server.url, 5)


def test_settings_that_would_store_a_secret_are_refused(tmp_path, monkeypatch):
    for endpoint_url in ("https://me:word@host/v1", "https://host/v1?key=word"):
        with pytest.raises(ValidationError, match="no password or query"):
            LanguageModel(model="m", endpoint=endpoint_url)
    with pytest.raises(ValidationError, match="key_variable"):
        LanguageModel(model="m", endpoint="http://a", key_variable="sk-word")
    monkeypatch.delenv("UNSET_KEY", raising=False)
    with pytest.raises(UserError, match="set UNSET_KEY"):
        ask(tmp_path, "http://127.0.0.1:1", 1, key_variable="UNSET_KEY")
