import pytest
from every_model import EVERY_MODEL, has_head, model_files
from subjects import Subject


@pytest.fixture(scope="module", params=EVERY_MODEL)
def subject(request, tmp_path_factory):
    path, head = model_files(request.param, tmp_path_factory.mktemp("model"))
    return Subject(path, head, has_head(request.param), tmp_path_factory.mktemp("written"))
