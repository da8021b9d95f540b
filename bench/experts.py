"""Time one MoE block with its routing, as a vLLM layer, beside every peer and the floor."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, fused_topk

import vllm_ckq
from bench import layers, sides, timing
from vllm_ckq import Glu, QuantizedWeight
from vllm_ckq.plugin.standalone import engine_config, finish_loading
from vllm_ckq.synthetic import (
    DEVICE,
    GPT_OSS_20B,
    MOE_MODELS,
    AnyFormat,
    Model,
    stored_bytes,
    stored_tensors,
)

Block = Callable[[Tensor, Tensor], Tensor]
"""Called with x and the router's logits."""

PEERS = {
    "w4a16": ("humming", "marlin"),
    "fp8": ("deep_gemm", "triton"),
    "mxfp4": ("humming", "marlin", "triton_unfused"),
    "mxfp8": ("humming", "marlin"),
}
"""vLLM's fastest `--moe-backend` choices for each format. For MXFP4, all keep x in 16 bits."""
_GPT_OSS_PEERS = (*PEERS["mxfp4"], "triton")  # Its fused kernel has gpt-oss's activation alone.
_MODELS = {**MOE_MODELS, "gpt-oss-20b": GPT_OSS_20B}
_OURS = ("ckq", "ckq-api")
_COPIES = 4
_BIAS_SPREAD = 4  # Enough gates and ups pass the limit that a missing clamp fails the check.
# Two products; with fp8, both of their inputs are rounded, and DeepGEMM rounds the weights again.
_TOLERANCE, _PEER_TOLERANCE, _FP8_TOLERANCE = 2 * timing.TOLERANCE, 3e-2, 0.12


@dataclass(frozen=True)
class Experts:
    """Each expert's weights by the name of their matrix, and the [E, N] biases in that order.

    After the first `distinct` experts, they repeat.
    """

    weights: Mapping[str, Sequence[QuantizedWeight]]
    biases: tuple[Tensor, Tensor, Tensor] | None
    glu: Glu
    distinct: int

    @classmethod
    def random(cls, model: Model, form: AnyFormat, distinct: int | None = None) -> "Experts":
        """Draw the experts of one block, by default all different."""
        distinct = distinct or model.experts
        sources = [expert % distinct for expert in range(model.experts)]
        weights = {}
        for name, shape in model.mlp.items():
            drawn = [form.random_weight(*shape) for _ in range(distinct)]
            weights[name] = [drawn[source] for source in sources]
        if not model.is_gpt_oss:
            return cls(weights, None, Glu(), distinct)
        gate, up, down = (
            _BIAS_SPREAD * torch.randn(distinct, n, device=DEVICE, dtype=form.dtype)[sources]
            for n, _ in model.mlp.values()
        )
        return cls(weights, (gate, up, down), Glu(alpha=1.702, beta=1.0, limit=7.0), distinct)

    @functools.cached_property
    def bytes_each(self) -> int:
        """The stored size of one expert's weights."""
        return stored_bytes(matrices[0] for matrices in self.weights.values())

    def output(self, expert: int, x: Tensor) -> Tensor:
        """Return one expert's output in fp32."""
        gate, up, down = (matrices[expert].dequantize() for matrices in self.weights.values())
        biases = [bias[expert] for bias in self.biases] if self.biases else [x.new_zeros(())] * 3
        gate_bias, up_bias, down_bias = biases
        gates = (x @ gate.T + gate_bias).clamp(max=self.glu.limit)
        ups = (x @ up.T + up_bias).clamp(-self.glu.limit, self.glu.limit) + self.glu.beta
        return (gates * (self.glu.alpha * gates).sigmoid() * ups) @ down.T + down_bias


def peers_of(format_name: str, model: Model) -> tuple[str, ...]:
    """Return the peers for a model's block."""
    return _GPT_OSS_PEERS if model.is_gpt_oss else PEERS[format_name]


def _api_block(model: Model, form: AnyFormat, plain: Experts) -> Block:
    gates, ups, downs = plain.weights.values()
    experts = vllm_ckq.preshuffle_experts(gates, ups, downs, plain.biases)

    def block(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids, _ = fused_topk(x, logits, model.top_k, renormalize=True)
        return vllm_ckq.moe(x, experts, ids, shares, glu=plain.glu, activations=form.activations)

    return block


def _gpt_oss_tensors(experts: Experts, expert: int) -> Iterator[tuple[str, Tensor]]:
    """Yield one expert's tensors by vLLM's names. The rows of gate and up alternate."""
    parts = [stored_tensors(matrices[expert]) for matrices in experts.weights.values()]
    kinds = {
        "weight": [part["weight_packed"] for part in parts],
        "weight_scale": [part["weight_scale"] for part in parts],
        "bias": [bias[expert] for bias in experts.biases or ()],
    }
    for kind, (gate, up, down) in kinds.items():
        yield f"w13_{kind}", torch.stack((gate, up), 1).flatten(0, 1)
        yield f"w2_{kind}", down


def _loaded_block(config: Any, model: Model, experts: Experts, prefix: str) -> Any:
    """Return vLLM's layer as the model builds it, before `finish_loading`."""
    options = {"quant_config": config.quant_config, "prefix": prefix}
    if model.is_gpt_oss:
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        options |= {"has_bias": True, "activation": "swigluoai"}
        options |= {"routed_experts_cls": GptOssRoutedExperts}
    with torch.device(DEVICE):
        sizes = model.experts, model.top_k, model.hidden, model.intermediate
        block = FusedMoEFactory(*sizes, **options)
    if model.is_gpt_oss:
        for expert in range(model.experts):
            for name, tensor in _gpt_oss_tensors(experts, expert):
                parameter, shard = getattr(block.routed_experts, name), name.partition("_")[0]
                parameter.weight_loader(parameter, tensor, name, f"gpt_oss_{shard}", expert)
        return block
    tensors_of = functools.cache(stored_tensors)  # Experts may repeat.
    stored = (
        (f"{expert}.{matrix}.{name}", tensor)
        for matrix, weights in experts.weights.items()
        for expert, weight in enumerate(weights)
        for name, tensor in tensors_of(weight).items()
    )
    list(block.routed_experts.load_weights(stored))
    return block


def _in_engine(config: Any, layer: Block, x: Tensor, logits: Tensor) -> Tensor:
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(x)):
        return layer(x, logits)


def build(
    side: str, model: Model, form: AnyFormat, experts: Experts, copies: int = _COPIES
) -> list[Block]:
    """Return several blocks, each with its own copy of the weights."""
    if side == "ckq-api":
        return [_api_block(model, form, experts) for _ in range(copies)]
    flags = {"quantization": "ckq"} if side == "ckq" else {"moe_backend": side}
    with engine_config(model, form, **flags) as config:
        prefixes = (f"model.layers.{index}.mlp.experts" for index in range(copies))
        blocks = [_loaded_block(config, model, experts, prefix) for prefix in prefixes]
        sides.require_ours(block.routed_experts for block in blocks if side == "ckq")
        finish_loading(config, torch.nn.ModuleList(blocks))
    return [functools.partial(_in_engine, config, block) for block in blocks]


def random_logits(model: Model, m: int, skewed: bool, dtype: torch.dtype) -> Tensor:
    """Return logits with a clear top k. Skewed, the r-th favourite is drawn at a rate of 1 / r."""
    ranks = 1.0 + torch.randperm(model.experts, device=DEVICE)
    ids = torch.multinomial((ranks ** -int(skewed)).expand(m, -1), model.top_k)
    logits = torch.full((m, model.experts), -10.0, device=DEVICE)
    return logits.scatter(1, ids, torch.rand(ids.shape, device=DEVICE)).to(dtype)


def answer(model: Model, experts: Experts, x: Tensor, logits: Tensor) -> Tensor:
    """Return the block's output in fp32."""
    chosen, ids = logits.float().topk(model.top_k)
    shares, total = chosen.softmax(1), torch.zeros_like(x, dtype=torch.float32)
    sources = ids % experts.distinct
    for expert in sources.unique().tolist():
        tokens, slots = torch.nonzero(sources == expert, as_tuple=True)
        y = experts.output(expert, x[tokens].float()) * shares[tokens, slots, None]
        total.index_add_(0, tokens, y)
    return total


def floor(model: Model, experts: Experts, logits: Tensor, limits: Mapping[str, float]) -> float:
    """Return the least microseconds: the longer of reading the chosen experts and multiplying."""
    ids = logits.topk(model.top_k).indices
    moved = len(ids.unique()) * experts.bytes_each + 4 * len(ids) * model.hidden
    flop = 2 * ids.numel() * 3 * model.hidden * model.intermediate
    return max(moved / limits["bytes_per_us"], flop / limits["flop_per_us"])


def time_sides(
    built: Mapping[str, list[Block]],
    x: Tensor,
    routings: Sequence[Tensor],
    expected: Tensor,
    form: AnyFormat,
    skipped: layers.Skipped,
    where: str,
    timer: layers.Timer = layers.settled_times,
    rows: Tensor | slice = layers.ALL_ROWS,
) -> dict[str, float]:
    """Return each side's microseconds per block. `rows` of its last output must be `expected`."""
    outputs = {}

    def run(side: str) -> None:
        for index, logits in enumerate(routings):
            outputs[side] = built[side][index % len(built[side])](x, logits)

    graphs = layers.captured(built, run, skipped, where)
    totals = timer(graphs, len(x))
    times = {side: time / len(routings) for side, time in totals.items()}
    for side, graph in graphs.items():
        graph.replay()
        exact = _PEER_TOLERANCE if sides.is_peer(side) else _TOLERANCE
        tolerance = _FP8_TOLERANCE if form.activations else exact
        with skipped.guard(side, where):
            timing.check(
                outputs[side][rows], expected, f"{side}{where} ({times[side]:.1f} us)", tolerance
            )
    return {side: times[side] for side in skipped.others(times, where)}


@torch.no_grad()
def main() -> None:
    """Run the benchmark, with uniform and with skewed routing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=_MODELS, default="Qwen3-30B-A3B")
    parser.set_defaults(activations="declared")
    peers = dict.fromkeys(peer for names in PEERS.values() for peer in names)
    options, form = layers.parse_options(parser, [*_OURS, *peers], list(PEERS))
    model = _MODELS[options.model]
    if model.is_gpt_oss and (options.format, options.dtype) != ("mxfp4", "bfloat16"):
        parser.error("gpt-oss needs --format mxfp4, in bfloat16")
    timing.use_side_stream()
    torch.manual_seed(0)
    experts = Experts.random(model, form)
    built, skipped = layers.build_sides(
        options.sides or (*_OURS, *peers_of(options.format, model)),
        lambda side: build(side, model, form, experts),
    )
    limits, rows = layers.hardware_limits(form), dict[str, list[dict[str, Any]]]()
    for name, routing in (("rows", "uniform"), ("skewed_rows", "skewed")):
        print(f"{routing} routing")
        rows[name] = []
        for m in options.tokens:
            read = min(m * model.top_k, model.experts) * experts.bytes_each
            calls = max(_COPIES, math.ceil(2 * timing.UNCACHED_BYTES / read))
            x = torch.randn(m, model.hidden, device=DEVICE, dtype=form.dtype)
            routings = [
                random_logits(model, m, routing == "skewed", form.dtype) for _ in range(calls)
            ]
            expected, where = answer(model, experts, x, routings[-1]), f" at {m} {routing} tokens"
            times = time_sides(built, x, routings, expected, form, skipped, where)
            least = sum(floor(model, experts, logits, limits) for logits in routings) / calls
            layers.report(m, times | {"floor": least}, rows[name])
    benchmark = "experts-gpt-oss" if model.is_gpt_oss else "experts"
    layers.save(benchmark, options, {**rows, "skipped": skipped, **limits})


if __name__ == "__main__":
    main()
