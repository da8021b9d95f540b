"""The compile pass on traced graphs, and the router, inside the process of `test_layers.py`."""

import functools
import os
from unittest import mock

import torch

from tests import checkpoints
from tests.cases import exact, random_weight
from tests.fused_cases import EPSILON, FUNCTIONS, activated, assert_close, normed, rotary_table
from tests.layers import finish, load, make_layer

CONFIG, HIDDEN, INNER = checkpoints.compressed_tensors_config(32, False), 96, 104


def _random(n, k):
    return random_weight(n, k, 32, True, torch.float16, scale=0.02)


def _mlp(prefix="model.layers.0.mlp.gate_up_proj"):
    """Return both layers as they load where the pass is installed, and their weights."""
    from vllm_ckq.plugin import fusion

    options = {"params_dtype": torch.float16, "return_bias": False}
    weights = _random(2 * INNER, HIDDEN), _random(HIDDEN, INNER)
    with mock.patch.object(fusion, "install", return_value=True):
        kind = "MergedColumnParallelLinear"
        gate_up = make_layer(kind, CONFIG, HIDDEN, [INNER] * 2, prefix=prefix, **options)
        down = make_layer("ReplicatedLinear", CONFIG, INNER, HIDDEN, **options)
    layers = zip((gate_up, down), weights, strict=True)
    return [finish(load(one, checkpoints.compressed_tensors(w))) for one, w in layers], weights


def _rewritten(function, *inputs):
    """Return the result after the pass, and the names of the operators that are left."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    from vllm_ckq.plugin.fusion import Fusion

    calls = []

    def rewrite(module, _):
        Fusion()(module.graph)
        module.graph.lint()
        module.recompile()
        names = (getattr(node.target, "_name", "") for node in module.graph.nodes)
        calls.extend(name for name in names if name.startswith("ckq"))
        return module

    backend = aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table())
    torch.compiler.reset()
    with torch.no_grad(), mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        return torch.compile(function, backend=backend, fullgraph=True)(*inputs), calls


def _glu(function, both):
    return FUNCTIONS[function](both[..., :INNER]) * both[..., INNER:]


def _norm(x, residual, gain):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, gain, EPSILON)


def _inputs():
    return [torch.randn(shape).half() for shape in ((5, HIDDEN), (5, HIDDEN), HIDDEN)]


def check_an_mlp_with_its_norms_becomes_three_calls():
    (gate_up, down), weights = _mlp()

    def block(function, x, residual, gain):
        x, residual = _norm(x, residual, gain)
        return _norm(down(_glu(function, gate_up(x))), residual, gain)

    for function in FUNCTIONS:
        inputs = _inputs()
        found, calls = _rewritten(functools.partial(block, function), *inputs)
        assert calls == ["ckq::fused_linear", "ckq::linear", "ckq::add_norm"], calls
        x, residual = normed(*inputs)
        y = activated(x, weights[0], function) @ exact(weights[1]).T
        for one, expected in zip(found, normed(y, residual, inputs[2]), strict=True):
            assert_close(one, expected, 2)


def check_the_spelling_of_transformers_fuses_too():
    (gate_up, down), weights = _mlp()

    def block(x, residual, gain):
        total = residual + x
        y = gate_up(torch.ops.vllm_ir.rms_norm(total, gain, EPSILON).view(-1, HIDDEN))
        return total + down(_glu("silu", y.view(1, -1, 2 * INNER)).view(-1, INNER))

    x, residual, gain = _inputs()
    y, calls = _rewritten(block, x[None], residual[None], gain)
    assert calls == ["ckq::fused_linear", "ckq::linear"], calls
    x, total = normed(x[None], residual[None], gain)
    assert_close(y, total + activated(x, weights[0]) @ exact(weights[1]).T, 2)


def check_the_norm_takes_over_a_gather():
    (gate_up, _), (weight, _) = _mlp()

    def block(x, residual, gain, order):
        return _glu("silu", gate_up(torch.ops.ckq.gather(_norm(x, residual, gain)[0], order)))

    inputs, order = _inputs(), torch.randperm(HIDDEN).int()
    y, calls = _rewritten(block, *inputs, order)
    assert calls == ["ckq::fused_linear"], calls
    assert_close(y, activated(normed(*inputs)[0][:, order], weight), 2)


def check_what_has_other_readers_stays_apart():
    (gate_up, _), (weight, _) = _mlp()

    def block(x, residual, gain):
        x, residual = _norm(x, residual, gain)
        both = gate_up(x)
        return x, both, _glu("silu", both)

    inputs = _inputs()
    (x, both, y), calls = _rewritten(block, *inputs)
    assert calls == ["ckq::linear"], calls
    assert_close(both, x.double() @ exact(weight).T)
    assert_close(y, activated(x, weight), 2)


def check_an_unknown_activation_or_a_computed_gain_stays_apart():
    (gate_up, _), (weight, _) = _mlp()

    def block(x, residual, gain):
        return _glu("silu", gate_up(_norm(x, residual, gain + 1)[0]).clamp(max=0.5))

    x, residual, gain = _inputs()
    y, calls = _rewritten(block, x, residual, gain)
    assert calls == ["ckq::linear"], calls
    both = normed(x, residual, gain + 1)[0] @ exact(weight).T
    assert_close(y, _glu("silu", both.clamp(max=0.5)), 2)


def check_a_gain_for_each_token_stays_apart():
    (gate_up, _), (weight, _) = _mlp()
    x, residual, _ = _inputs()
    gains = torch.randn_like(x)
    y, calls = _rewritten(lambda *inputs: gate_up(_norm(*inputs)[0]), x, residual, gains)
    assert calls == ["ckq::linear"], calls
    assert_close(y, normed(x, residual, gains)[0] @ exact(weight).T, 2)


def _attention(norms, by_halves=True, turned=32):
    """Return the operators that are left, once the results match vLLM's own definitions."""
    weight, options = _random(128, HIDDEN), {"params_dtype": torch.float16, "return_bias": False}
    layer = make_layer("ReplicatedLinear", CONFIG, HIDDEN, 128, **options)
    layer = finish(load(layer, checkpoints.compressed_tensors(weight)))

    def block(x, positions, table, *gains):
        *both, values = layer(x).split([64, 32, 32], -1)
        for i, gain in enumerate(gains):
            heads = torch.ops.vllm_ir.rms_norm(both[i].view(len(x), -1, 32), gain, EPSILON)
            both[i] = heads.view(both[i].shape)
        return *torch.ops.vllm_ir.rotary_embedding(positions, *both, 32, table, by_halves), values

    inputs = _inputs()[0], torch.randint(50, (5,)), rotary_table(turned, torch.float16)
    inputs += tuple(torch.randn(32).half() for _ in range(norms))
    found, calls = _rewritten(block, *inputs)
    for y, expected in zip(found, block(*inputs), strict=True):
        assert_close(y, expected.double(), 2)
    return calls


def check_a_rotation_takes_both_its_norms_or_none():
    for norms in 0, 2:
        assert _attention(norms) == ["ckq::linear", "ckq::rotate"]


def check_other_rotations_stay_apart():
    for calls in _attention(1), _attention(2, by_halves=False), _attention(2, turned=16):
        assert calls == ["ckq::linear"], calls


def check_only_a_decoders_own_mlp_is_paired():
    for prefix, paired in [
        ("language_model.model.layers.3.mlp.gate_up_proj", True),
        ("model.layers.3.mlp.shared_experts.gate_up_proj", False),
        ("vision_tower.layers.3.mlp.gate_up_proj", False),
    ]:
        assert _mlp(prefix)[0][0].quant_method.paired == paired, prefix


def check_vllms_cache_key_says_whether_the_pass_runs():
    """A cached graph for paired weights is wrong on others."""
    from torch._inductor import config as inductor
    from vllm.config import CompilationMode, get_current_vllm_config
    from vllm.config.utils import hash_config

    from vllm_ckq.plugin import fusion

    config = get_current_vllm_config()
    compiling = {"mode": CompilationMode.VLLM_COMPILE, "backend": "inductor"}

    def key_beside(other_pass):
        with (
            inductor.patch(post_grad_custom_pre_pass=other_pass),
            mock.patch.dict(vars(config.compilation_config), compiling),
            mock.patch.dict(config.additional_config),
            mock.patch.object(fusion, "serves_neighbours", return_value=True),
        ):
            assert fusion.install() == (other_pass is None)
            return hash_config(config)

    assert key_beside(None) == key_beside(None) != key_beside(lambda graph: None)


def check_the_routers_layers_act_only_where_ckq_serves_neighbours():
    from vllm.model_executor.layers.fused_moe import GateLinear
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    from vllm_ckq.plugin import router

    def built(scoring="softmax"):
        return GateLinear(HIDDEN, 8, True, None, torch.float16), FusedTopKRouter(2, 8, scoring)

    gate, top_k = built()
    assert (type(gate.quant_method).__name__, top_k.has_kernel) == (
        "UnquantizedLinearMethod",
        False,
    )
    with mock.patch.object(router, "serves_neighbours", return_value=True):
        (gate, top_k), sigmoid = built(), built("sigmoid")[1]
    assert not sigmoid.has_kernel
    x = _inputs()[0]
    weight, bias = gate.weight.data.normal_(), gate.bias.data.normal_()
    logits, calls = _rewritten(lambda x: gate(x)[0], x)
    assert calls == ["ckq::router_logits"], calls
    assert_close(logits, x.double() @ weight.double().T + bias)
    best = logits.float().topk(2)
    expected = best.values.softmax(1), best.indices
    torch.testing.assert_close(top_k.select_experts(x, logits, torch.int64), expected)
