import ast
import os
import subprocess
import sys

from support import ROOT

LAYERS = ["errors", "seam", "core", "tables", "checkpoint", "ingest", "checks", "integrations", "cli"]


def test_imports_run_one_way_and_only_the_commands_print():
    for level, layer in enumerate(LAYERS[2:-1], 2):
        for path in (ROOT / "streamblr" / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("streamblr"):
                    used = node.module.split(".")[1] if "." in node.module else node.names[0].name
                    assert LAYERS.index(used) <= level, path
                assert not (isinstance(node, ast.Name) and node.id in ("print", "click")), path


def test_the_row_kernels_work_where_no_cache_can_be_written():
    script = """
import streamblr
streamblr.warm_up()
p = streamblr.SequentialPosterior(1, intercept=False, prior_precision=1, noise_precision=1)
p.update([1], 4)
print(round(p.predict([1]).mean, 9))
"""
    # This locator serves only code that was typed into IPython, so Numba finds no cache folder at all.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "2.0\n", result.stderr
