"""Values that are nearly right, since those reach deepest: a real sample with a few of its parts replaced."""

import copy

from hypothesis import strategies as st

NUMBERS = st.sampled_from([0, 1, -1, 2, 16, 255, 2**31, 2**32, 2**63 - 1, -(2**63), 1.5, 1e300, float("nan")])
TEXTS = st.text(max_size=8) | st.sampled_from(["user", "system", "tool", "text", "image_url", "GPU", "CPU", "\0", ""])


def values(*more):
    return st.recursive(
        st.one_of(st.none(), st.booleans(), NUMBERS, TEXTS, *more),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
        max_leaves=5,
    )


@st.composite
def mutated(draw, samples, replacements, keys=TEXTS):
    root = [copy.deepcopy(draw(st.sampled_from(samples)))]
    for _ in range(draw(st.integers(0, 3))):
        holder, key = root, 0
        while isinstance(inner := holder[key], dict | list) and inner and (holder is root or draw(st.integers(0, 3))):
            holder, key = inner, draw(st.sampled_from(list(inner if isinstance(inner, dict) else range(len(inner)))))
        action = draw(st.sampled_from(["replace", "replace", "remove", "add"]))
        if action == "remove" and holder is not root:
            del holder[key]
        else:
            holder[draw(keys) if action == "add" and isinstance(holder, dict) else key] = draw(replacements)
    return root[0]


@st.composite
def damaged(draw, whole):
    """The bytes as they are, mostly, and sometimes with a stretch replaced."""
    raw = draw(whole)
    if draw(st.integers(0, 4)):
        return raw
    start = draw(st.integers(0, len(raw)))
    return raw[:start] + draw(st.binary(max_size=4)) + raw[start + draw(st.integers(0, 40)) :]
