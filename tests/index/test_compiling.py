"""What numba costs: who imports it, and where its machine code is kept."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

LOOP = """
from extproc.index.compiling import kernel

@kernel
def double(number: int) -> int:
    return 2 * number

print(double(2), len(double.stats.cache_hits))
"""
# Permissions do not stop root, so this makes numba's test of a folder fail as it does on a read-only filesystem.
READ_ONLY = "import tempfile; tempfile.TemporaryFile = lambda **_: open('/', 'w'); "


def python(code, cwd=ROOT, **env):
    env["PYTHONPATH"] = str(ROOT)
    return subprocess.check_output([sys.executable, "-c", code], cwd=cwd, env=env, text=True).strip()


@pytest.mark.parametrize("module", ["extproc.cli", "extproc.workers.worker"])
def test_numba_is_not_imported_where_there_is_no_index(module):
    assert python(f"import sys, {module}; print('numba' in sys.modules)") == "False"


def test_a_read_only_image_loads_its_compiled_code_and_starts_without_it_too(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    locator = "extproc.index.compiling.ReadOnlyCache"
    assert f"NUMBA_CACHE_LOCATOR_CLASSES={locator}" in (ROOT / "Dockerfile").read_text()
    env = {"NUMBA_CACHE_LOCATOR_CLASSES": locator, "HOME": str(tmp_path)}
    assert python("import loop", tmp_path, **env) == "4 0"
    assert python(READ_ONLY + "import loop", tmp_path, **env) == "4 1"
    shutil.rmtree(tmp_path / "__pycache__")
    assert python(READ_ONLY + "import loop", tmp_path, **env) == "4 0"
