import dataclasses
import inspect

import pytest

import extproc
from tests.compat.facts import assert_kept, values
from tests.support.fleets import payload, stored


def signature_facts(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} by name"
        if parameter.default is not parameter.empty:
            yield f"{name} has {parameter.name}={parameter.default!r}"


def test_names_and_signatures():
    facts = [f"Tokenized has the field {field.name}" for field in dataclasses.fields(extproc.Tokenized)]
    for name in extproc.__all__:
        kind = getattr(extproc, name)
        facts.append(f"{name} is an exception" if issubclass(kind, Exception) else f"{name} is a class")
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if method == "__init__" or not method.startswith("_"):
                facts += signature_facts(f"{name}.{method}", function)
    assert_kept("library", facts)


def test_results_and_errors(demo_model, tmp_path):
    tokenizer = extproc.Tokenizer(demo_model)
    result = tokenizer.tokenize({"model": "demo", "prompt": [[1, 2], [3]], "cache_salt": "tenant"})
    facts = list(values("tokenize", dataclasses.asdict(result)))
    refused = {
        "no JSON": (b"{", "/v1/completions"),
        "no prompt": ({}, "/v1/models"),
        "too many prompts": ({"prompt": [[1]] * 100_000}, None),
        "a stored response": ({"input": "Why?", "previous_response_id": "resp_1"}, "/v1/responses"),
    }
    for name, arguments in refused.items():
        with pytest.raises(extproc.TokenizeError) as caught:
            tokenizer.tokenize(*arguments)
        facts.append(f"{name} has the reason {caught.value.reason}")
    with pytest.raises(extproc.LoadError):
        extproc.Tokenizer(str(tmp_path))

    index = extproc.PrefixIndex()
    prompt = list(range(40))
    index.apply("a:8000", payload(stored(prompt)))
    index.apply("b:8000", payload(stored(prompt[:16], lora_name="sql")))
    facts += values("score", index.score(prompt))
    facts += values("score with an adapter", index.score(prompt, adapter="sql"))
    with pytest.raises(ValueError, match=r"."):
        index.apply("a:8000", b"\xc1")
    index.remove("a:8000")
    assert index.score(prompt) == {"b:8000": 0}
    assert_kept("library-results", facts)
