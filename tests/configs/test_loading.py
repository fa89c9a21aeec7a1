import codecs

import pytest

from chiscope.configs.errors import UserError
from chiscope.configs.loading import load_study

STUDY = """\
# Études
output: runs/a
sae: saes/b
sets:
  web:
    files: data/*.jsonl
    where: {meta.kind: news}
    documents: 10000
  v1.5:
    model: org/model
    documents: 100
"""


@pytest.fixture
def load(tmp_path):
    def load(content=STUDY, *overrides):
        path = tmp_path / "study.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_study(str(path), overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        STUDY.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + STUDY.replace("\n", "\r\n").encode(),
        STUDY.replace("\n", "\r\n").encode("utf-16"),
        STUDY.replace("\n", "  \n\n"),
        f"---\n{STUDY}...\n",
        *(
            STUDY.replace("10000", n)
            for n in ("10_000", "1e4", "1E+4", "1.0e4", "'10000'", "010000")
        ),
        STUDY.replace("{meta.kind: news}", "{meta: {kind: [news]}}"),
        STUDY + "model: ~\nmax_tokens:\ncheck_fit: yes\n",
    ],
    ids=range(13),
)
def test_a_study_as_people_save_it_is_the_same_study(load, content):
    assert load(content) == load()


def test_a_tilde_is_null_or_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "s.yaml").write_text(STUDY.replace("data/", "~/data/") + "sink_ratio: ~\n")
    study = load_study("~/s.yaml")
    assert study.sink_ratio is None
    assert study.sets["web"].files == ["~/data/*.jsonl"]


def test_values_that_only_look_like_other_types_stay_text(load):
    study = load(STUDY, "sets.web.where={lang: [no, on], zip: 0123, day: 2024-01-02, at: '1:30'}")
    expected = {"lang": ["no", "on"], "zip": ["0123"], "day": ["2024-01-02"], "at": ["1:30"]}
    assert study.sets["web"].where == expected


def test_numbers_may_name_sets_and_sources(load):
    mix = "  2024: {sources: {1.10: {files: a, weight: 1}}, documents: 5}\nreference: 2024\n"
    study = load(STUDY + mix)
    assert study.reference == "2024"
    assert list(study.sets["2024"].sources) == ["1.10"]


def test_overrides_reach_any_key(load):
    study = load(
        STUDY,
        "max_tokens=1e2",
        "output=s3://bucket/a=b",
        "analysis.length_bins=[50, 5]",
        "sets.v1.5.documents=2_000",
        "sets.web.documents=null",
        "sets.web.where.meta.kind=blog",
        "sets.web.where_not.meta.lang=[de, fr]",
        "sets.code.files=src/**/*.py",
    )
    assert (study.max_tokens, study.output) == (100, "s3://bucket/a=b")
    assert study.analysis.length_bins == (5, 50)
    assert study.sets["v1.5"].documents == 2000
    web = study.sets["web"]
    assert web.documents is None
    assert (web.where, web.where_not) == ({"meta.kind": ["blog"]}, {"meta.lang": ["de", "fr"]})
    assert study.sets["code"].files == ["src/**/*.py"]


@pytest.mark.parametrize("glob", ["*.jsonl", "**/*.txt", "[2024] data/a.csv"])
def test_an_override_that_is_no_yaml_is_text(load, glob):
    assert load(STUDY, f"sets.web.files={glob}").sets["web"].files == [glob]


def test_an_override_leaves_the_other_users_of_an_anchor_alone(load):
    shared = "  a: &a {model: m, documents: 5}\n  b: *a\n  c: {<<: *a, documents: 7}\n"
    sets = load(STUDY + shared, "sets.a.documents=6").sets
    assert [sets[name].documents for name in "abc"] == [6, 5, 7]


def test_a_mix_gives_its_sources_their_defaults(load):
    sources = "{a: {files: a, weight: 1}, b: {files: b, weight: 1, text: code}}"
    mix = load(STUDY, f"sets.mix={{sources: {sources}, text: body, documents: 9}}").sets["mix"]
    assert [corpus.text for corpus in mix.corpora().values()] == [["body"], ["code"]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_token=5", r"unknown key 'max_token'\. Did you mean 'max_tokens'\?"),
        ("sets.web.docs=5", r"sets\.web: unknown key 'docs'\. Did you mean 'documents'\?"),
        ("sets.web.model=m", "sets.web: a set has one of `files`"),
        ("sets.wbe.documents=5", "sets.wbe: a set has one of `files`"),
        ("sets.new.model=m", r"sets\.new\.documents is required"),
        ("sets.web.documents=0", "sets.web.documents: should be greater than 0, not 0"),
        ("sets.web.documents=1.5", "sets.web.documents: should be a valid integer"),
        ("sets.web.documents=10,000", "sets.web.documents: should be a valid integer.*'10,000'"),
        ("sets.web.where.a=[[b]]", "sets.web.where: a takes a value or a list of values"),
        ("sets.web.where.a=[]", r"sets\.web\.where\.a: .*at least 1 item"),
        ("sets.m={sources: {a: {files: a, weight: 0}}, documents: 1}", "weight: should be greater"),
        ("reference=wbe", r"no set 'wbe'\. Did you mean 'web'\?"),
        ("held_out=1.5", "neither a share between 0 and 1 nor the name of a set"),
        ("max_tokens", "write an override as key=value"),
        ("sets..documents=1", "write an override as key=value"),
    ],
)
def test_a_wrong_setting_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(STUDY, override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a study is a YAML mapping"),
        (STUDY + "output: b\n", "line 12: the key 'output' appears twice"),
        (STUDY.replace("  web", "\tweb"), r"line 5: found character '\\t'"),
        (STUDY.replace("data/*", "*"), "line 6: .* quotes"),
        (STUDY.replace("runs/a", '"C:\\data"'), "line 2: .* quotes"),
        (STUDY.replace("runs/a", "{{ output }}"), "line 2: a key must be a name"),
        (STUDY.encode("cp1252"), "not UTF-8 text"),
        (STUDY + "seed: !!python/object/apply:os.getpid []", "line 12: could not determine a"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_study_is_refused_with_its_line(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_an_unknown_name_lists_the_bundled_studies():
    with pytest.raises(UserError, match=r"no such file\. The bundled studies are: demo"):
        load_study("dmeo")
