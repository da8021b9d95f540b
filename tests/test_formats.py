import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import checkpoints
from tests.cases import exact, random_weight
from vllm_ckq.formats import awq, compressed_tensors, gptq

GPTQ_FLAVOURS = {
    "AutoGPTQ": {},
    "GPTQModel": checkpoints.GPTQMODEL,
    "v2": {"checkpoint_format": "gptq_v2", **checkpoints.GPTQMODEL},
}
GROUPS = st.sampled_from([16, 32, 64, 96, 128, 256, None])
EIGHTS = st.integers(1, 40).map(lambda count: 8 * count)


@given(n=st.integers(1, 99), k=st.integers(1, 400), group=GROUPS, zeros=st.booleans())
def test_compressed_tensors(n, k, group, zeros):
    weight = random_weight(n, k, group, zeros)
    read = compressed_tensors.scheme(group, not zeros).read(
        checkpoints.compressed_tensors(weight), n, k
    )
    assert torch.equal(exact(read), exact(weight))


@pytest.mark.parametrize("config", GPTQ_FLAVOURS.values(), ids=GPTQ_FLAVOURS)
@given(n=EIGHTS, k=EIGHTS, group=GROUPS, zeros=st.booleans())
def test_gptq(config, n, k, group, zeros):
    weight = random_weight(n, k, group, zeros, torch.float16)
    read = gptq.scheme(group or -1, not zeros, config).read(checkpoints.gptq(weight, config), n, k)
    assert torch.equal(exact(read), exact(weight))


@given(n=EIGHTS, k=st.integers(1, 400), group=GROUPS, zeros=st.booleans())
def test_awq(n, k, group, zeros):
    weight = random_weight(n, k, group, zeros, torch.float16)
    read = awq.scheme(group or -1, not zeros).read(checkpoints.awq(weight), n, k)
    assert torch.equal(exact(read), exact(weight))


def test_awq_nibble_order():
    stored = {
        "qweight": torch.tensor([[0x75316420]], dtype=torch.int32),
        "scales": torch.ones(1, 8),
    }
    assert awq.scheme(-1, True).read(stored, 8, 1).values.flatten().tolist() == list(range(8))


@pytest.mark.parametrize("stored_zeros", [0x77777777, 0x88888888 - 2**32])
def test_symmetric_gptq_has_zero_point_8_whatever_is_stored(stored_zeros):
    weight = random_weight(16, 64, 32)
    stored = checkpoints.gptq(weight, {})
    stored["qzeros"].fill_(stored_zeros)
    assert torch.equal(exact(gptq.scheme(32, True, {}).read(stored, 16, 64)), exact(weight))


@pytest.mark.parametrize("group", [128, None])
@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_that_cut_a_group_join_to_the_whole(group, ranks):
    weight, k = random_weight(24, 384, group, zeros=True), 384 // ranks
    stored, scheme = checkpoints.compressed_tensors(weight), compressed_tensors.scheme(group, False)
    shards = [
        exact(scheme.read(stored | {"weight_packed": words}, 24, k, rank * k))
        for rank, words in enumerate(stored["weight_packed"].chunk(ranks, 1))
    ]
    assert torch.equal(torch.cat(shards, 1), exact(weight))
