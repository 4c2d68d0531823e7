"""The image's command, given the `args` of a manifest. No image is built."""

import pytest

from tests.support import ROOT
from tests.support.command import KVPICK, run


def test_a_manifests_args_go_to_the_kvpick_command():
    assert '\nENTRYPOINT ["kvpick"]\n' in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("args", [["--pool-name", "m", "--zap-encoder", "json"], ["--grpc-port=1", "--pool-name=m"]])
async def test_args_that_begin_with_a_flag_of_serve_run_serve(args, tmp_path):
    status, _, errors = await run(*KVPICK, *args, env={"KUBECONFIG": str(tmp_path / "missing")})
    assert status == 1
    assert "--pool-name needs a service account's token or KUBECONFIG" in errors


@pytest.mark.parametrize(("first", "words"), [("--help", "Commands:"), ("--version", "version"), ("--poo", "No such")])
async def test_any_other_first_argument_does_not(first, words):
    _, out, errors = await run(*KVPICK, first)
    assert words in out + errors
