import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import exact, random_weight
from vllm_ckq import QuantizedWeight, preshuffle, unshuffle
from vllm_ckq.synthetic import MODELS


@given(
    n=st.integers(1, 200),
    k=st.integers(1, 600),
    group=st.sampled_from([16, 32, 48, 64, 96, 128, 192, 256, None]),
    zeros=st.booleans(),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_layout_round_trips_exactly(n, k, group, zeros, scale_dtype):
    weight = random_weight(n, k, group, zeros, scale_dtype)
    back = unshuffle(preshuffle(weight))
    assert torch.equal(back.values, weight.values)
    assert back.scales.dtype == scale_dtype
    assert torch.equal(exact(back), exact(weight))
    assert torch.equal(weight.dequantize(torch.float64), exact(weight))


@pytest.mark.parametrize(("block", "blocks"), [((32, 64), (3, 4)), ((70, 200), (1, 1))])
def test_a_scale_may_cover_several_rows(block, blocks):
    weight = QuantizedWeight(random_weight(70, 200).values, torch.randn(blocks), block)
    assert torch.equal(unshuffle(preshuffle(weight)).dequantize(torch.float64), exact(weight))


def test_a_word_holds_the_documented_elements():
    weight = random_weight(128, 128)
    panel, chunk, tile, pair, quad, fragment = 1, 1, 2, 5, 3, 1
    word = int(
        preshuffle(weight).words.view(2, 2, 4, 8, 4, 4)[panel, chunk, tile, pair, quad, fragment]
    )
    for nibble in range(8):
        row = 64 * panel + 16 * tile + 2 * pair + (nibble & 1)
        column = 64 * chunk + 16 * fragment + 8 * (nibble >> 1 & 1) + 2 * quad + (nibble >> 2)
        assert word >> 4 * nibble & 15 == weight.values[row, column]


REAL_SHAPES = [(960, 576), (576, 1536), (2112, 7168), (2880, 2880), *MODELS["Qwen3-8B"].linears(8)]


@pytest.mark.parametrize(("n", "k"), REAL_SHAPES)
@pytest.mark.parametrize("group", [32, 64, None])
def test_one_copy_is_hardly_larger_than_the_checkpoint(n, k, group):
    weight = random_weight(n, k, group, zeros=True)
    stored = n * k / 2 + weight.scales.nbytes + weight.zeros.numel() / 2
    assert preshuffle(weight).nbytes <= 1.05 * stored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.zeros(8, 64, dtype=torch.int8)}, "values must be torch.uint8"),
        (
            {"values": torch.full((8, 64), 16, dtype=torch.uint8)},
            "values must lie between 0 and 15",
        ),
        ({"values": torch.zeros(64, dtype=torch.uint8)}, "non-empty matrix"),
        ({"scales": torch.ones(8, 3)}, r"scales must have shape \[8, 2\]"),
        ({"scales": torch.full((8, 2), torch.nan)}, "NaN"),
        ({"scales": torch.full((8, 2), torch.inf)}, "infinity"),
        ({"scales": torch.ones(8, 2, device="meta")}, "are on meta"),
        ({"zeros": torch.full((8, 2), 16, dtype=torch.uint8)}, "zeros must lie"),
        ({"block": (1, 40)}, "multiple of 16"),
        ({"block": (0, 32)}, "positive"),
    ],
)
def test_a_bad_description_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(random_weight(8, 64, 32), **change)
