import os
from types import SimpleNamespace

import pytest

# Tests reach nothing but the model hub, whatever the clients' defaults are.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def ray_session():
    """One embedded Ray for all the studies that tests run in this process."""
    from chiscope.cluster import session

    with session.ray_session():
        yield


@pytest.fixture(scope="module")
def warm_actors(ray_session):
    """A module's studies share their actors, each of which takes seconds to import torch."""
    from chiscope.cluster import compute, pool, progress

    shared = pool.Pool(progress.Progress())

    def lend(reporter):
        shared.progress = reporter
        return SimpleNamespace(
            **{n: getattr(shared, n) for n in ("map", "reserve_for", "cpus")}, release=lambda: None
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compute, "Pool", lend)
        yield
    shared.release()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def sae(tmp_path_factory, llama):
    from tests import tiny

    return tiny.save_sae(tmp_path_factory.mktemp("saes") / "tiny-sae", llama)
