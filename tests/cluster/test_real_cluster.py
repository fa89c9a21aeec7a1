"""`ray job submit` to an autoscaling cluster, with everything on S3, and faults along the way."""

import shutil
import subprocess
import time

import pytest
import s3fs

from chiscope.store.folder import Folder
from chiscope.store.output import Output
from chiscope.store.status import read_status
from tests.servers import S3, SECRET, Cluster, kill_tree, wait_for
from tests.studies import assert_same_chi, chiscope, corpus, settings_of, write_study

pytestmark = pytest.mark.slow

DOCUMENTS, SHARD = 3000, 30


@pytest.fixture(scope="module")
def s3():
    server = S3()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        server.fs = s3fs.S3FileSystem(use_listings_cache=False)
        try:
            server.fs.mkdir("bucket")
            yield server
        finally:
            server.stop()
            shutil.rmtree(server.folder)


@pytest.fixture(scope="module")
def cluster(s3):
    started = Cluster(s3.variables)
    yield started
    started.stop()


@pytest.fixture(scope="module")
def study(s3, llama, sae, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    corpus(folder / "web.jsonl", DOCUMENTS)
    for name, local in {"web.jsonl": folder / "web.jsonl", "model": llama, "sae": sae}.items():
        s3.fs.put(str(local), f"bucket/{name}", recursive=True)
    model = {"model": "s3://bucket/model"}
    sets = {"web": {"files": "s3://bucket/*.jsonl"}, "model": model | {"documents": 100}}
    settings = settings_of("", "s3://bucket/sae", sets, cluster={"shard_documents": SHARD}, **model)
    return write_study(folder / "study.yaml", settings)


@pytest.fixture(scope="module")
def submit(cluster, study):
    return lambda name, *more: cluster.submit("run", study, f"output=s3://bucket/{name}", *more)


def finish(job):
    assert job.wait(420) == 0, job.log.read_text()
    return job.log.read_text()


def take_over(url, name, *stages):
    """Spares a run the stages that its test is not about."""
    first, folder = Folder(url), Output.claim(Folder(f"s3://bucket/{name}")).folder
    for file in (file for stage in stages for file in first.names(stage)):
        folder.copy(first, file)


def records(name):
    return sorted(Folder(f"s3://bucket/{name}").names("records"))


@pytest.fixture(scope="module")
def undisturbed(cluster, submit):
    """Its URL, and the number of workers over time."""
    workers, job = [len(cluster.workers())], submit("undisturbed")
    wait_for(lambda: workers.append(len(cluster.workers())) or job.poll() is not None, 420)
    return "s3://bucket/undisturbed", workers, finish(job)


@pytest.fixture
def start_capturing(submit, undisturbed):
    """Submits a job that has only capture and analysis left, and returns in mid-capture."""

    def start(name, *more):
        take_over(undisturbed[0], name, "calibrations", "dictionaries", "surveys", "texts", "fits")
        job = submit(name, *more)
        wait_for(lambda: len(records(name)) >= 4 or job.poll() is not None)
        assert 4 <= len(records(name)) < DOCUMENTS / SHARD, job.log.read_text()
        return job

    return start


def test_a_job_scales_up_from_zero_finishes_and_scales_down(s3, cluster, undisturbed):
    url, workers, log = undisturbed
    assert subprocess.run(
        [cluster.python, "-c", "import chiscope"], cwd="/", check=False
    ).returncode
    assert (workers[0], max(workers)) == (0, 2)
    assert f"Report: {url}/report.html" in log
    activity, sets = read_status(Folder(url))
    assert (activity.state, sets["web"].captured, sets["model"].captured) == (
        "finished",
        DOCUMENTS,
        100,
    )
    wait_for(lambda: not cluster.workers())
    assert SECRET not in log
    assert not any(
        SECRET.encode() in content for content in s3.fs.cat(url, recursive=True).values()
    )


def test_a_killed_actor_and_a_killed_node_are_replaced(cluster, start_capturing, undisturbed):
    job = start_capturing("killed", "cluster.max_replicas=1")
    (actor,) = cluster.processes("ray::Worker")
    actor.kill()
    before = len(records("killed"))
    wait_for(lambda: len(records("killed")) > before + 4)
    (actor,) = cluster.processes("ray::Worker")
    kill_tree(next(node for node in cluster.workers() if node in actor.parents()))
    assert finish(job).count("its actor died") >= 2
    assert_same_chi("s3://bucket/killed", undisturbed[0])


def test_storage_may_be_away_for_twenty_seconds(s3, start_capturing, undisturbed):
    job = start_capturing("away")
    s3.stop()
    time.sleep(20)
    s3.start()
    finish(job)
    assert_same_chi("s3://bucket/away", undisturbed[0])


def test_a_killed_driver_resumes_and_repairs_a_record_that_is_cut_short(
    cluster, start_capturing, submit, undisturbed
):
    job, folder = start_capturing("resumed"), Folder("s3://bucket/resumed")
    running = cluster.processes("python -m chiscope run")
    (driver,) = (process for process in running if process.cmdline()[0] == "python")
    driver.kill()
    assert job.wait(120) != 0
    assert not folder.names("tables")
    assert 0 < read_status(folder)[1]["web"].captured < DOCUMENTS
    cut = records("resumed")[0]
    folder.write(cut, folder.read(cut)[:1000])
    assert f"{cut} is damaged" in finish(submit("resumed"))
    assert_same_chi(folder.url(), undisturbed[0])


def test_two_drivers_on_one_output_count_nothing_twice(submit, undisturbed):
    take_over(undisturbed[0], "twice", "calibrations", "dictionaries", "surveys", "fits")
    for job in [submit("twice", "cluster.max_replicas=1") for _ in range(2)]:
        finish(job)
    assert_same_chi("s3://bucket/twice", undisturbed[0])


def test_a_relative_output_is_refused_in_a_job(cluster, study):
    job = cluster.submit("run", study, "output=runs/lost")
    assert job.wait(120) != 0
    assert "lies in Ray's temporary folder and would be lost" in job.log.read_text()


def test_a_resource_that_no_node_type_has_is_named(submit):
    job = submit("impossible", "cluster.accelerator_type=B999")
    assert job.wait(120) != 0
    assert "(B999), which the cluster does not have and cannot start" in job.log.read_text()


def test_listings_are_fresh_and_the_first_of_two_writers_wins(s3):
    folder = Folder("s3://bucket/shared")
    folder.write("a/first", b"1", once=True)
    assert folder.names("a") == {"a/first"}
    s3.fs.pipe("bucket/shared/a/second", b"2")
    folder.write("a/second", b"late", once=True)
    assert (folder.names("a"), folder.read("a/second")) == ({"a/first", "a/second"}, b"2")
    Folder("s3://bucket/other").copy(folder, "a/second")
    assert s3.fs.cat("bucket/other/a/second") == b"2"


def test_wrong_credentials_are_named_and_not_shown(study):
    result = chiscope("run", study, "output=s3://bucket/denied", AWS_SECRET_ACCESS_KEY="wr0ng-key")
    assert result.returncode == 2
    assert "s3://bucket/" in result.stderr
    assert "wr0ng-key" not in result.stderr
    assert "Traceback" not in result.stderr
