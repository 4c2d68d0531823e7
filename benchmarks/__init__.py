"""Benchmarks. Each compares within one run, with its variants interleaved, because machines are noisy."""
