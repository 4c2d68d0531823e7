"""An earlier revision of the picker, taken from git, to run beside today's with today's dependencies."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support import ROOT

RELEASE = "8cb2adc"


@contextlib.contextmanager
def extracted(revision: str = RELEASE) -> Iterator[Path]:
    """A temporary folder in which `python -m extproc` runs that revision."""
    archive = subprocess.run(["git", "archive", "--end-of-options", revision, "extproc"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"cannot take {revision} from git, as in a shallow clone: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory(prefix="kvpick-released-") as name:
        folder = Path(name).resolve()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        # If the installed package won, today's picker would be compared with itself and nothing would show it.
        found = subprocess.check_output([sys.executable, "-c", "import extproc; print(extproc.__file__)"], cwd=folder)
        if not Path(found.decode().strip()).is_relative_to(folder):
            sys.exit(f"Python takes the installed package in place of {revision}; unset PYTHONSAFEPATH")
        yield folder
