import pytest

from tests.support.jobs import CPU


@pytest.fixture(scope="session")
def cpu_torch():
    if not (CPU / "bin" / "torchrun").exists():
        pytest.skip(f"there is no CPU build of torch in {CPU}")
