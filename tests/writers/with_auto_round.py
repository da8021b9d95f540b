"""AutoRound writes. A second, equal run that packs nothing gives the dequantized weights."""

import copy
from functools import partial
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.writers import common


def write(folder, form, sparse=False, **settings):
    source = common.source(folder, sparse)

    def tool():
        return AutoRound(
            AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16),
            tokenizer=AutoTokenizer.from_pretrained(source),
            iters=0,
            amp=False,  # or a CPU with bf16 would round the dequantized weights to that
            disable_opt_rtn=True,
            device_map="cpu",
            low_cpu_mem_usage=False,
            **copy.deepcopy(settings),
        )

    _, saved = tool().quantize_and_save(str(folder.with_name(f"{folder.name}.saved")), format=form)
    Path(saved[0] if isinstance(saved, list) else saved).rename(folder)
    model, _ = tool().quantize()
    return {name: layer.weight for name, layer in common.projections(model).items()}


RULES = {"down_proj": {"group_size": 32}, "o_proj": {"bits": 16}, "lm_head": {"bits": 4}}
CASES = {
    "gptq-packing": partial(write, form="auto_round", group_size=128),
    "awq-packing": partial(write, form="auto_round:auto_awq", group_size=64, sym=False),
    "asymmetric-v1": partial(write, form="auto_round:auto_gptq", group_size=32, sym=False),
    "asymmetric-v2": partial(write, form="auto_round:gptqmodel", group_size=32, sym=False),
    "rules-and-head": partial(write, form="auto_round", group_size=128, layer_config=RULES),
    "experts": partial(write, form="auto_round", group_size=64, sparse=True),
}

if __name__ == "__main__":
    common.main(CASES)
