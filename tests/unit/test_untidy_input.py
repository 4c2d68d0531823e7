"""Input as people and other programs write it gives what the tidy form gives."""

import json

import pytest

from extproc.cluster.static import StaticPool
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks
from extproc.values import Member, Request
from tests.support.fleets import Bench
from tests.support.rig import CHAT, COMPLETIONS, chat

TIDY = [Member("127.0.0.1", 8000), Member("127.0.0.2", 8000, 5557)]


async def read_pool(path, raw):
    path.write_bytes(raw)
    found, checks = [], Checks()
    await StaticPool(Settings(endpoints_file=path), checks, found.extend).start()
    return found, checks.all()[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_an_untidy_endpoints_file(tmp_path, encoding):
    text = "# GPUs\r\n\r\n  HTTP://localhost:8000/v1  # the old one\r\n\t127.0.0.2:8000 , events = 5557\u00a0"
    assert (await read_pool(tmp_path / "pool", text.encode(encoding)))[0] == TIDY


async def test_a_wrong_line_is_named_and_an_empty_file_fails_a_check(tmp_path):
    with pytest.raises(SettingsError, match=r"line 3: .*HOST:PORT"):
        await read_pool(tmp_path / "pool", b"127.0.0.1:8000\n\n127.0.0.2\n")
    assert not (await read_pool(tmp_path / "pool", b"# None yet.\n"))[1].ok


@pytest.mark.parametrize(
    ("path", "tidy", "untidy"),
    [
        (COMPLETIONS, {"prompt": [11, 12]}, {"prompt": [11.0, 12.0]}),
        (COMPLETIONS, {"prompt": [[11, 12]]}, {"prompt": [["11", 12]]}),
        (CHAT, chat("Hi", add_generation_prompt=False), chat("Hi", add_generation_prompt="False")),
        (
            CHAT,
            chat("Hi", truncate_prompt_tokens=5),
            chat("Hi", truncate_prompt_tokens="5", continue_final_message="no"),
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_that_an_engine_would_coerce(smol, path, tidy, untidy, encoding):
    picker = Bench(1, smol).picker
    bodies = json.dumps(tidy).encode(), json.dumps(untidy, indent=2).replace("\n", "\r\n").encode(encoding)
    (wanted,), (found,) = [(await picker.read(Request(path, body))).prompt.sequences for body in bodies]
    assert found.tolist() == wanted.tolist()
