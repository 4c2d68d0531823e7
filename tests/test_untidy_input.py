"""Input as people and other programs write it gives what the tidy form gives."""

import json
import os
from pathlib import Path

import pytest

from extproc.discovery.static import StaticPool
from extproc.prompts.rename import rename
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks
from extproc.types import EndpointSpec, Request
from tests.support.fleets import Bench
from tests.support.rig import CHAT, COMPLETIONS, chat

TIDY = [EndpointSpec("127.0.0.1", 8000), EndpointSpec("127.0.0.2", 8000, 5557)]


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
    ("line", "cause"),
    [
        ("127.0.0.010:80", "IPv4"),
        ("127.1:80", "IPv4"),
        ("127.0.0.1:0", "cannot be 0"),
        ("127.0.0.1:80,events=0", "cannot be 0"),
        ("127.0.0.1:80,events=1,events=2", "twice"),
    ],
)
async def test_a_slip_is_not_taken_for_another_address(tmp_path, line, cause):
    with pytest.raises(SettingsError, match=f"line 1: .*{cause}"):
        await read_pool(tmp_path / "pool", line.encode())


async def test_a_piped_list_is_kept():
    (ours, theirs), found = os.pipe(), []
    os.write(theirs, b"127.0.0.1:8000")
    os.close(theirs)
    pool = StaticPool(Settings(endpoints_file=Path(f"/dev/fd/{ours}")), Checks(), found.append)
    for _ in range(5):
        await pool.start()
    os.close(ours)
    assert found == [TIDY[:1]] * 5


async def test_a_file_empties_the_pool_only_once_it_stays_blank(tmp_path):
    path, found = tmp_path / "pool", []
    pool = StaticPool(Settings(endpoints_file=path), Checks(), found.append)
    for text in ["127.0.0.1:8000", "", "\n"] * 2 + [""]:
        path.write_text(text)
        await pool.start()
    assert found == [TIDY[:1]] * 6 + [[]]


@pytest.mark.parametrize("odd", [b"NaN", b"-Infinity", b'"\\ud83d \\\\uD"'])
def test_the_model_is_rewritten_in_a_long_body_that_only_an_engine_would_take(odd):
    body = b'\xef\xbb\xbf{"model": "x", "odd": %s, "pad": "%s", "model": "NaN"}' % (odd, b"a" * 3_000_000)
    assert rename(body, {"NaN": "new"}.__getitem__) == body.removesuffix(b'"NaN"}') + b'"new"}'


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
    (wanted,), (found,) = [(await picker.prepare(Request(path, body))).prompt.sequences for body in bodies]
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_model_is_rewritten_in_any_encoding_that_engines_take(encoding):
    body = '{"prompt": "\u6f6e", "model": "old"}'.encode(encoding)
    assert json.loads(rename(body, lambda _: "new")) == json.loads(body) | {"model": "new"}
    assert rename(body, lambda old: old) is body
    with pytest.raises(LookupError):
        rename(body[:-1], lambda _: "new")
