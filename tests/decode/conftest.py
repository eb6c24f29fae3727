import pytest

import mpitrain
from tests import tiny


@pytest.fixture(scope="session")
def translator_run(solo, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    return tiny.train(solo, corpora, folder, layout={"precision": "float32"}, steps=60, save_every=30)


@pytest.fixture(scope="session")
def language_model_run(solo, corpora, tmp_path_factory):
    return tiny.train(solo, corpora, tmp_path_factory.mktemp("llama"), "llama", {"precision": "float32"}, steps=40)


@pytest.fixture(scope="session")
def translator(solo, translator_run):
    return mpitrain.load(translator_run, comm=solo, precision="float64")


@pytest.fixture(scope="session")
def language_model(solo, language_model_run):
    return mpitrain.load(language_model_run, comm=solo, precision="float64")
