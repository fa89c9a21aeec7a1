from tests.drawing import capped

HEAD = "output: a\nsae: b\n"
SETS = "sets: {web: {files: a}}\n"
LOAD = """
import sys
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load_study
for path in sys.argv[1:]:
    try:
        print(len(load_study(path).sets), "sets")
    except UserError as error:
        print(str(error).replace("\\n", " "))
"""


def ladder(rung):
    """Nine anchors, each of which holds the one before it ten times."""
    steps = (f"k{i + 1}: &k{i + 1} {rung.format(', '.join([f'*k{i}'] * 10))}\n" for i in range(9))
    return "k0: &k0 {a: 1}\n" + "".join(steps)


def entries(count, value):
    return "{" + ", ".join(f"s{i}: {value}" for i in range(count)) + "}"


def test_a_study_beyond_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    sources = entries(1025, "{files: a, weight: 1}")
    cases = [
        (f"sets: {entries(256, '{files: a}')}", "256 sets"),
        (f"sets: {entries(257, '{files: a}')}", "at most 256 items"),
        (f"sets: {{mix: {{documents: 1, sources: {sources}}}}}", "at most 1024 items"),
        ("sets: {web: {files: a, documents: 1e10}}", "less than or equal to 1000000000"),
        (f"sets: {{web: {{files: a, documents: {'9' * 5000}}}}}", "Exceeds the limit"),
        (SETS + "#" * (4 << 20), "over 4 MiB"),
        (SETS + ladder("[{}]"), "over 100,000 values"),
        (SETS + ladder("{{<<: [{}]}}"), "over 100,000 values"),
        ("sets: &a {web: {files: a, where: *a}}", "over 100,000 values"),
        (SETS + "seed: " + "[" * 100_000, "nested over 32 deep"),
        (f"sets: {{web: {{files: [{'[], ' * 2000}]}}}}", "files.9: should be a valid string"),
    ]
    paths = [tmp_path / f"{number}.yaml" for number in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_text(HEAD + content)
    for line, (_, message) in zip(capped(LOAD, *paths), cases, strict=True):
        assert message in line
        assert len(line) < 2500
