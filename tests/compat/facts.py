"""What the release did, as lines of text that must all stay true. Later releases may add to them."""

import json
import os

from tests.support import ROOT

RELEASED = ROOT / "tests/data/released"


def recorded(name, today):
    """The text of a recorded file. One that is missing is written only on request, and none is ever replaced."""
    path = RELEASED / name
    if os.environ.get("RECORD_RELEASE") and not path.exists():
        path.write_text(today)
    return path.read_text()


def assert_kept(name, facts):
    today = set(facts)
    released = recorded(f"{name}.txt", "".join(f"{fact}\n" for fact in sorted(today))).splitlines()
    assert released
    lost = "\n".join(fact for fact in released if fact not in today)
    new = "\n".join(sorted(today.difference(released))[:40])
    assert not lost, f"True of the release, and no longer:\n{lost}\n\nNew since then:\n{new}"


def shown(value):
    return json.dumps(value, sort_keys=True, default=bytes.hex)


def types(path, value):
    """Every field with its type. A null shows only that the field exists, since it often depends on timing."""
    yield path
    if isinstance(value, dict):
        for name, each in value.items():
            yield from types(f"{path}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from types(f"{path}[]", each)
    if value is not None:
        yield f"{path}: {type(value).__name__}"


def values(path, value):
    """Every leaf with its value. A list counts as a leaf."""
    if isinstance(value, dict) and value:
        for name, each in value.items():
            yield from values(f"{path}.{name}", each)
    else:
        yield f"{path} = {shown(value)}"
