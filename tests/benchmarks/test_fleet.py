import subprocess
import sys

from tests.support import ROOT


def test_the_routing_benchmark_divides_by_the_best_baseline():
    """With no sharing, every rule that counts queued tokens does about equally well."""
    flags = ["--generated=no-sharing", "--requests=300", "--engines=2", "--seeds=1", "--variants=kvpick"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.fleet", *flags], cwd=ROOT, text=True)
    light, heavy, worst, _ = [line.strip("| ").split(" | ") for line in output.splitlines()[-4:]]
    assert (light[2], heavy[2]) == ("60%", "90%")
    assert float(light[5]) < float(heavy[5])
    assert 0.8 < float(worst[-1]) == max(float(light[-1]), float(heavy[-1])) < 1.2
