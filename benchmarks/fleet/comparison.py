"""Every policy on one workload, at rates that the baselines alone decide."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from benchmarks.fleet.baselines import BASELINES
from benchmarks.fleet.simulation import Result, Setup, highest_rate, measure

_SATURATED_SECONDS = 10.0
_LOAD = 0.9


@dataclass
class Comparison:
    setup: Setup
    seeds: range

    @cached_property
    def saturation(self) -> float:
        """The highest rate at which some baseline keeps the mean time to first token under ten seconds."""
        best = 0.0
        for name in sorted(BASELINES, key=lambda name: name != "llm-d affinity"):  # The likeliest first, to skip more.

            def mean(rate: float, name: str = name) -> float:
                return fmean(measure(self.setup, name, rate, seed).mean for seed in self.seeds)

            if not best or mean(best) < _SATURATED_SECONDS:
                best = max(best, highest_rate(mean, _SATURATED_SECONDS, best or self.setup.engines))
        if not 0 < best < float("inf"):
            raise SystemExit(f"{self.setup.workload.name}: no rate saturates the fleet. Use more requests.")
        return best

    def loaded(self, policy: str, load: float = _LOAD) -> list[Result]:
        """By seed."""
        return [measure(self.setup, policy, load * self.saturation, seed) for seed in self.seeds]

    def highest_rates(self, policy: str) -> list[float]:
        """By seed: the highest rate within the workload's objective."""
        rates: list[float] = []
        guess = _LOAD * self.saturation if policy in BASELINES else self.best_baseline_rate
        for seed in self.seeds:

            def p90(rate: float, seed: int = seed) -> float:
                return measure(self.setup, policy, rate, seed).p90

            rates.append(highest_rate(p90, self.setup.workload.objective, guess))
            guess = rates[-1] if 0 < rates[-1] < float("inf") else guess
        return rates

    @cached_property
    def best_baseline_rate(self) -> float:
        return max(fmean(self.highest_rates(name)) for name in BASELINES) or self.saturation
