import pytest
from golden_checkpoints import unpack_checkpoint
from golden_models import model_path


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On tiny models, OpenMP's threads only spin, and on a busy machine they make each operation wait."""
    torch = pytest.importorskip("torch", reason="torch is not installed")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a case's folder."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda case: (
        root / case if (root / case).exists() else unpack_checkpoint(model_path(case).parent, root / case)
    )
