import importlib.util
import subprocess
import sys

from perf.catalog import BENCHMARKS


def perf(*args):
    return subprocess.run([sys.executable, "-m", *args], capture_output=True, text=True)


def test_the_listing_names_every_benchmark_and_each_exists():
    listing = perf("perf").stdout
    for benchmark in BENCHMARKS:
        assert f"  {benchmark.name} " in listing
        assert importlib.util.find_spec(benchmark.module)


def test_an_unknown_name_is_refused():
    result = perf("perf", "nothing")
    assert result.returncode == 1
    assert "no benchmark named 'nothing'" in result.stderr


def test_a_benchmark_runs_by_its_name_and_by_its_earlier_module_name():
    for result in (perf("perf", "soak", "--help"), perf("perf.soak", "--help")):
        assert result.returncode == 0, result.stderr
        assert "--requests" in result.stdout
