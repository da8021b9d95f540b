import pytest

from vllm_ckq.cache import cache_folder, cached


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_each_key_is_made_once():
    assert cached("kind", "a", lambda: b"first") == b"first"
    assert cached("kind", "a", lambda: b"second") == b"first"
    assert cached("kind", "b", lambda: b"third") == b"third"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cached("kind", "a", lambda: b"first")
    (entry,) = (cache_folder() / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kind", "a", lambda: b"second") == b"second"
    assert cached("kind", "a", lambda: b"third") == b"second"


def test_an_unwritable_cache_only_warns(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert cached("kind", "a", lambda: b"made") == b"made"
    assert "cannot write its cache" in caplog.text
