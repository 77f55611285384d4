import pytest
from seeing_models import CASES, write_checkpoint


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYMOE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(case, tmp_path_factory):
    """A name for `load`."""
    return f"{write_checkpoint(case, tmp_path_factory.mktemp('checkpoint'))}:BF16"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return f"{write_checkpoint('gemma4', tmp_path_factory.mktemp('checkpoint'))}:BF16"
