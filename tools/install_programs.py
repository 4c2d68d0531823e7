"""Installs the programs that the tests run, from conda-forge, into a folder of the checkout. It needs no conda."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(specs: list[str], prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    folder = Path(sys.argv[2]).resolve()
    # Each paragraph of the list gets a prefix of its own, since Valkey and Redis refuse to share one.
    for number, paragraph in enumerate(Path(sys.argv[1]).read_text().split("\n\n")):
        asyncio.run(install(paragraph.split(), folder / f"extra-{number}" if number else folder, folder / "cache"))
    os._exit(0)  # The library's threads can crash an interpreter that is shutting down.
