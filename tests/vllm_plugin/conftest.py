from importlib.util import find_spec

import pytest

from tests.vllm_plugin.ranks import Ranks


@pytest.fixture(scope="package")
def started(tmp_path_factory):
    """Gives the group of so many ranks. Each takes many seconds to start, so it is kept."""
    if not find_spec("vllm"):
        pytest.skip("vLLM is not installed: run make test-vllm")
    folder, groups = tmp_path_factory.mktemp("ranks"), {}

    def group(count, module="worker", **variables):
        if (count, module) not in groups:
            groups[count, module] = Ranks(count, folder, module, **variables)
        return groups[count, module]

    yield group
    for ranks in groups.values():
        ranks.close()


@pytest.fixture(params=[1, 2], ids=["1-rank", "2-ranks"])
def ranks(request, started):
    return started(request.param)


@pytest.fixture
def one_rank(started):
    return started(1)


@pytest.fixture
def two_ranks(started):
    return started(2)


@pytest.fixture
def stock(started):
    """A rank in which vLLM loads no plugin."""
    return started(1, "stock", VLLM_PLUGINS="")
