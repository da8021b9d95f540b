import re
from pathlib import Path


def test_the_layer_api_example_runs():
    page = (Path(__file__).parents[1] / "docs/layer-api.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["y"].shape == (3, 512)
