import pytest

from tests.support.venv import Venv


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    return Venv.with_torch(tmp_path_factory.mktemp("healthy") / "venv")


@pytest.fixture
def venv(healthy, tmp_path):
    """A copy to break. Its path has a space, so that every fix must quote it."""
    return healthy.copy(tmp_path / "my venv")
