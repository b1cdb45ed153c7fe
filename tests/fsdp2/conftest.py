import pytest
from harness import parallel


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return parallel.saved(parallel.llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return parallel.saved(parallel.moe, tmp_path_factory.mktemp("moe"))
