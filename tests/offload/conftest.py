import pytest
from golden_checkpoints import unpack_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a case's folder."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda case: root / case if (root / case).exists() else unpack_checkpoint(case, root / case)
