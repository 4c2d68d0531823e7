"""The numpy hash table, compared with a dict."""

import numpy as np
import pytest

from extproc.index.table import Table


@pytest.mark.parametrize("seed", range(3))
def test_table_agrees_with_a_dict_while_it_grows(seed):
    rng = np.random.default_rng(seed)
    universe = rng.integers(1, 2**64, 60_000, dtype=np.uint64)
    table = Table(np.uint32)
    table.expected = seed * 10_000
    model = {}
    for _ in range(60):
        keys = np.unique(rng.choice(universe, rng.choice([1, 50, 20_000])))
        found, values = table.read(keys)
        assert found.tolist() == [key in model for key in keys.tolist()]
        assert values.tolist() == [model.get(key, 0) for key in keys.tolist()]
        values = rng.integers(1, 1000, len(keys), dtype=np.uint32)
        keep = rng.random(len(keys)) < 0.8
        table.write(keys, values, keep)
        model.update(zip(keys[keep].tolist(), values[keep].tolist(), strict=True))
        for key in keys[~keep].tolist():
            model.pop(key, None)
        assert len(table) == len(model)
    keys, values = table.items()
    assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == model
