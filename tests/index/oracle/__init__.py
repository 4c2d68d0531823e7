"""The index in plain numpy, as it was released. The compiled index must give the same results."""
