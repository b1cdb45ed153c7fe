"""A quantised base that `from_pretrained` cuts as it loads, against one process that loads it."""

import pytest
from harness import needs_fsdp2, run_alone, run_ranks

import fsdpfix
from fsdpfix.compat import tensors

from .schemes import NAMES, Source, bits, each
from .training import assert_close, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra="if slow"),
    needs_fsdp2,
]


@pytest.mark.parametrize("name", each(["nf4", "torchao-int8"], NAMES))
def test_it_has_the_bits_of_one_process_and_trains_alike(name, tmp_path):
    source = Source(name, tmp_path)

    def alone():
        model = source.whole()
        return bits(model), train(model, range(3))

    def on_rank(rank):
        model = source.in_shards()
        assert all(map(tensors.is_dtensor, model.parameters()))
        with fsdpfix.gathered(model):
            loaded = bits(model)
        return loaded, train(model, [rank])

    want, trained = run_alone(alone)
    for loaded, got in run_ranks(on_rank, 3):
        assert name == "fp8" or loaded == want
        assert_close(got, trained)
