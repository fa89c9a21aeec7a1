import shutil

import pytest


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tests.atlas import planted

    return planted.save_planted_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def atlas(tmp_path_factory, encoder):
    """Of the planted topics, and two documents that the tagger refuses."""
    from tests.atlas import planted

    texts = [*planted.documents(), "998 nothing", "999 nothing"]
    return planted.build(
        planted.settings_of(tmp_path_factory.mktemp("atlas"), encoder), None, texts
    )


@pytest.fixture
def rebuild(atlas, encoder, tmp_path):
    """Builds again with some changes, in a copy of that atlas."""
    from tests.atlas import planted

    shutil.copytree(atlas.folder.url(), tmp_path / "copy")
    texts = [*planted.documents(), "998 nothing", "999 nothing"]

    def build(scripted=None, work=None, **changes):
        given = planted.settings_of(tmp_path / "copy", encoder, **changes)
        return planted.build(given, scripted, texts, work)

    build.output = tmp_path / "copy"
    return build
