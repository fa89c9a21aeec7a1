"""The command line, in processes of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from chiscope.store.folder import Folder
from chiscope.store.status import read_status
from tests import tiny
from tests.servers import wait_for
from tests.studies import ROOT, chiscope, command, corpus, settings_of, write_study

_ISOLATED = ["unshare", "--net", "--map-root-user", "bash", "-c"]
_WATCHED = """
ip link set lo up
"$@" & run=$!
while kill -0 $run 2>/dev/null; do cat /proc/net/{tcp,tcp6,udp,udp6} >> $0/sockets; sleep 0.3; done
cat /proc/net/snmp > $0/snmp
wait $run
"""
_LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


@pytest.fixture(scope="module")
def study(tmp_path_factory, sae):
    folder = tmp_path_factory.mktemp("cli")
    shifted = [f"{text} 0101 0101 0101" for text in tiny.texts(200, 1, (3, 9))]
    sets = {
        "web": corpus(folder / "web.jsonl", 400),
        "[b]digits[/b]": {"files": tiny.write_jsonl(folder / "digits.jsonl", shifted)},
    }
    return write_study(folder / "study.yaml", settings_of(folder / "run", sae, sets))


def test_plan_run_rerun_status_and_report(study):
    output = Path(study).parent / "run"
    planned = chiscope("plan", study).stdout
    assert planned.splitlines()[1].split()[:4] == ["web", "~400", "0", "0"]
    assert not output.exists()

    first = chiscope("run", study, RAY_OVERRIDE_RESOURCES='{"CPU": 1}')
    assert first.returncode == 0, first.stderr
    assert first.stderr.startswith(planned)
    assert "Capturing: 600 documents in" in first.stderr
    assert "[b]digits[/b] against web: moved most" in first.stdout
    assert first.stdout.endswith(f"Report: {output}/report.html\n")

    again = chiscope("run", study, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert again.stdout == first.stdout
    assert "numpy" in imported
    assert not imported & {"ray", "torch", "transformers"}

    status = chiscope("status", output).stdout.splitlines()
    assert status[0].startswith("Finished")
    assert status[2].split() == ["web", "400", "400", "400", "0", "0"]
    (output / "report.html").unlink()
    assert chiscope("report", output).stdout.strip() == str(output / "report.html")
    assert (output / "report.html").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_token=5", "unknown key 'max_token'. Did you mean 'max_tokens'?"),
        ("sets.web.files=/nowhere/*.jsonl", "/nowhere/*.jsonl matches no file"),
        ("sets.web.text=body", "web.jsonl has no field 'body'"),
        ("sae=/nowhere", "sae: /nowhere is neither a folder nor"),
        ("model=/nowhere", "/nowhere: no such model folder"),
        ("report.labels=/nowhere.csv", "report.labels: there is no CSV"),
        ("sets.web.keep=0", "sets.web.keep: should be greater than 0"),
        ("output=s3://me:hunter2@bucket/run", "holds a password"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(study, tmp_path, override, message):
    result = chiscope("run", study, f"output={tmp_path / 'run'}", override)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert "hunter2" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_output_that_workers_do_not_see_is_refused(study):
    result = chiscope("run", study, "output=memory://each-process-has-its-own")
    assert result.returncode == 2
    assert "does not see the driver's memory://" in result.stderr


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume(study, tmp_path):
    arguments = ("run", study, f"output={tmp_path}", "cluster.shard_documents=2")
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "cwd": ROOT}
    # A test run in the background inherits a SIGINT that is ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command(*arguments), **options) as run:
        wait_for(lambda: Folder(tmp_path).names("records"))
        os.killpg(run.pid, signal.SIGINT)  # as a terminal sends it
        errors = run.communicate(timeout=60)[1]
    assert run.returncode == 130
    assert errors.endswith("run the same command to resume.\n")
    assert "Traceback" not in errors
    activity, sets = read_status(Folder(tmp_path))
    assert activity.state == "stopped"
    left = 600 - sum(each.captured for each in sets.values())
    assert 0 < left < 600
    assert "Capturing: 600 " not in (resumed := chiscope(*arguments)).stderr
    assert resumed.returncode == 0


@pytest.mark.slow
def test_an_embedded_ray_stays_on_loopback_even_under_uv_run(study, tmp_path):
    """In a network namespace, where an attempt to reach anyone fails and is counted."""
    if subprocess.run([*_ISOLATED, "ip link"], capture_output=True, check=False).returncode:
        pytest.skip("needs network namespaces and `ip`")
    uv = [Path(sys.executable).with_name("uv"), "run", "--no-project", "--offline"]
    run = [*uv, *command("run", study, f"output={tmp_path / 'run'}")]
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "AWS_", "HF_HUB_"))}
    (home := tmp_path / "home").mkdir()
    plain |= {"HOME": str(home), "UV_CACHE_DIR": str(tmp_path / "uv")}
    subprocess.run(
        [*_ISOLATED, _WATCHED, tmp_path, *run], env=plain, cwd=ROOT, check=True, timeout=300
    )
    names, values = (line.split() for line in (tmp_path / "snmp").read_text().splitlines()[:2])
    assert values[names.index("OutNoRoutes")] == "0"
    rows = [line.split() for line in (tmp_path / "sockets").read_text().splitlines()]
    addresses = {row[1].partition(":")[0] for row in rows if row[0] != "sl"}
    assert addresses
    assert addresses <= _LOOPBACK
    assert not (home / ".ray").exists()
