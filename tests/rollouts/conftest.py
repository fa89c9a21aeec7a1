import pytest


@pytest.fixture(scope="session")
def instruct(tmp_path_factory):
    from tests.rollouts.making import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("instruct"))


@pytest.fixture(scope="session")
def words(instruct):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(instruct)
