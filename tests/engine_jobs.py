"""Starts one vLLM engine after another and records what each answers: `engine_jobs.py JOBS.json`.

It is a process of its own, because vLLM fixes its platform on import. Further ranks are further
such processes, which share the jobs for vLLM's `external_launcher`.
"""

import functools
import json
import os
import sys
import traceback
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))
PROMPTS = [
    [(7 * i * i + 3 * row) % 250 for i in range(length)] for row, length in enumerate((3, 21, 70))
]


def answers(engine, count, adapter=None):
    """Returns each sequence, and the log-probability of each token after its first."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    sampling = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    found, lora = [], adapter and LoRARequest("adapter", 1, adapter)
    for reply in engine.generate(
        [{"prompt_token_ids": p} for p in PROMPTS], sampling, use_tqdm=False, lora_request=lora
    ):
        tokens = [*reply.prompt_token_ids, *reply.outputs[0].token_ids]
        steps = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        found.append(
            (tokens, [step[token].logprob for token, step in zip(tokens[1:], steps, strict=True)])
        )
    return found


def _bytes(layers):
    return sum(p.untyped_storage().nbytes() for layer in layers for p in layer.parameters())


def describe(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_ckq.plugin.linear import CkqLinearMethod

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LinearBase)}
    experts = [layer for layer in model.modules() if isinstance(layer, RoutedExperts)]
    return {
        "methods": {name: type(layer.quant_method).__name__ for name, layer in layers.items()},
        "bytes": _bytes(layers.values()),
        "expert_methods": [layer.quant_method.method_name for layer in experts],
        "own_top_k": any(getattr(layer, "has_kernel", False) for layer in model.modules()),
        "expert_bytes": _bytes(experts),
        "addresses": [p.data_ptr() for p in model.parameters() if p.numel()],
        "input_scales": {
            name: layer.input_scale.item()
            for name, layer in layers.items()
            if isinstance(layer.quant_method, CkqLinearMethod) and hasattr(layer, "input_scale")
        },
        "kv_scales": [
            [layer.k_scale.item(), layer.v_scale.item()]
            for layer in model.modules()
            if hasattr(layer, "k_scale") and layer.k_scale.numel() == 1
        ],
    }


def save_weights(model, path):
    """Saves what each of ckq's linear layers makes of the identity."""
    import torch

    from vllm_ckq.plugin.linear import CkqLinearMethod

    found = {}
    for name, layer in model.named_modules():
        if isinstance(method := getattr(layer, "quant_method", None), CkqLinearMethod):
            device = next(layer.parameters()).device
            identity = torch.eye(method.shard.k, dtype=method.shard.dtype, device=device)
            found[name] = method.apply(layer, identity).T.cpu()
    torch.save(found, path)


def use(engine, arguments, reload_from, adapter, weights_to, sleep, tokens):
    from safetensors.torch import load_file

    result = engine.apply_model(describe)[0]
    if weights_to:
        engine.apply_model(functools.partial(save_weights, path=weights_to))
    if sleep:
        engine.sleep(level=sleep)
        engine.wake_up()
    if reload_from:
        source = {"weights_path": reload_from}
        if arguments.get("load_format") == "dummy":  # That loader reads no files.
            source = {"weights_iterator": load_file(f"{reload_from}/model.safetensors").items()}
        engine.collective_rpc("reload_weights", kwargs=source)
        before, result = result, engine.apply_model(describe)[0]
        result["addresses_kept"] = result["addresses"] == before["addresses"]
    result["answers"] = answers(engine, tokens)
    if adapter:
        result["adapted"] = {"answers": answers(engine, tokens, adapter)}
    if "speculative_config" in arguments:
        counters = [metric for metric in engine.get_metrics() if hasattr(metric, "value")]
        result["counters"] = {counter.name: counter.value for counter in counters}
    return result


def _import_model(folder):
    """With an empty cache, vLLM would start a process to inspect the class, which takes 20 s."""
    from vllm import ModelRegistry

    for name in json.loads(Path(folder, "config.json").read_text())["architectures"]:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def run(arguments, **steps):
    from vllm import LLM

    _import_model(arguments["model"])
    engine = LLM(**arguments)
    try:
        return use(engine, arguments, **steps)
    finally:  # Left to the garbage collector, this would end a later engine's process group.
        engine.llm_engine.engine_core.shutdown()


def _join_ranks(store):
    """Joins through a file, so that no port is needed."""
    from torch.distributed import init_process_group
    from vllm.platforms import current_platform

    place = {"rank": RANK, "world_size": int(os.environ["WORLD_SIZE"])}
    init_process_group(current_platform.dist_backend, store.as_uri(), **place)


def main(path):
    import torch
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    # An engine's shutdown calls this on a GPU, and PyTorch 2.11 lacks it.
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)
    results = {}
    for name, job in json.loads(path.read_text()).items():
        shared = job["arguments"].get("distributed_executor_backend") == "external_launcher"
        if shared:
            _join_ranks(path.with_name(f"{name}.store"))
        elif RANK:
            continue
        print(f"\n=== job {name}", flush=True)
        try:
            results[name] = run(**job)
        except Exception as error:
            if shared:
                raise  # The other rank would wait for this one.
            traceback.print_exc()
            results[name] = {"error": str(error)}
        destroy_model_parallel()
        destroy_distributed_environment()
    if not RANK:
        path.with_name("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
