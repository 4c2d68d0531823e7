import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.gateway.renaming import ResponseRenamer


def bodies(name):
    tool = {"input": {"model": "served"}, "text": '"model":"served"'}
    whole = json.dumps({"content": [tool], "model": name}).encode()
    events = [{"message": {"model": name}}, tool, {"choices": [], "model": name}, {"message": "model"}]
    stream = "".join(f"event: e\r\ndata: {json.dumps(each)}\r\n\r\n" for each in events) + "data: [DONE]\n\n"
    return whole, stream.encode()


@pytest.mark.parametrize("is_event_stream", [False, True])
@given(cuts=st.lists(st.integers(0, 300)))
def test_only_the_responses_own_model_changes_however_the_body_is_cut(is_event_stream, cuts):
    body = bodies("served")[is_event_stream]
    renamer = ResponseRenamer("asked", is_event_stream, may_hold=True)
    ends = [0, *sorted(cuts), 1000]
    passed = [renamer.rename(body[start:end], last=False) for start, end in pairwise(ends)]
    assert b"".join([*passed, renamer.rename(b"", last=True)]) == bodies("asked")[is_event_stream]


@given(chunks=st.lists(st.binary()), is_event_stream=st.booleans(), may_hold=st.booleans())
def test_a_body_that_names_no_model_passes_whole(chunks, is_event_stream, may_hold):
    renamer = ResponseRenamer("asked", is_event_stream, may_hold)
    passed = [renamer.rename(chunk, last=False) for chunk in chunks]
    assert b"".join([*passed, renamer.rename(b"", last=True)]) == b"".join(chunks)
