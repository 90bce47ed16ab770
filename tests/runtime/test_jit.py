import runpy

import numba
import pytest

KERNEL = """
from streamblr.runtime.jit import compiled

@compiled({})
def twice(x):
    return 2 * x
"""


@pytest.mark.parametrize("signature", ["", "'float64(float64)'"])
@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbi", 40), ("nbc", 0), ("nbc", 200)])
def test_a_damaged_cache_compiles_again_and_is_mended(tmp_path, monkeypatch, signature, suffix, kept):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (source := tmp_path / "kernel.py").write_text(KERNEL.format(signature))

    def came_from_cache():
        twice = runpy.run_path(str(source), run_name=__name__)["twice"]
        assert twice(1.5) == 3.0
        return bool(twice.stats.cache_hits)

    assert not came_from_cache()
    (damaged,) = tmp_path.rglob(f"*.{suffix}")
    damaged.write_bytes(damaged.read_bytes()[:kept])
    assert [came_from_cache(), came_from_cache()] == [False, True]
