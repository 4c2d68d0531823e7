import re
import subprocess
import sys

import pytest

import extproc
from tests.support import RECORDINGS, ROOT, recorded
from tests.support.fleets import ids, payload, stored


def test_the_example_in_the_manual_prints_what_it_says():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)[1]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == re.search(r"print\(.*# (.*)", code)[1]


def test_a_chat_keeps_its_template_whether_or_not_its_path_is_given():
    tokenizer = extproc.Tokenizer(str(RECORDINGS / "tiny-bos"))
    cases = [case for case in recorded("tokenize-models.jsonl") if case["model"] == "tiny-bos"]
    for case in cases:
        assert tokenizer.tokenize(case["body"], case["path"]).prompts == [case["token_ids"]]
    chat = next(case for case in cases if "chat" in case["path"])
    assert tokenizer.tokenize(chat["body"]).prompts == [chat["token_ids"]]
    for body, path in [(chat["body"], "/v1/completions"), (b"{", None), ({"messages": [5]}, None), ({}, None)]:
        with pytest.raises(extproc.TokenizeError):
            tokenizer.tokenize(body, path)


def test_the_same_ids_are_scored_as_the_index_changes():
    index, tokens = extproc.PrefixIndex(), ids(40)
    assert index.score(tokens) == {}
    index.apply("a", payload(stored(tokens, extra_keys=[["salt"], None])))
    with pytest.raises(ValueError, match="1 of"):
        index.apply("b", payload(stored(tokens[:16]), {"type": "BlockRemoved"}))
    assert (index.score(tokens), index.score(tokens, salt="salt")) == ({"a": 0, "b": 16}, {"a": 32, "b": 0})
    index.remove("b")
    assert index.score(tokens) == index.score([]) == {"a": 0}
    with pytest.raises(extproc.TokenizeError):
        index.score("text")


def test_importing_loads_no_server():
    code = "import extproc, sys; extproc.PrefixIndex; assert not {'grpc', 'aiohttp', 'zmq', 'redis'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
