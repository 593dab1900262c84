import json
import subprocess
import sys


def test_the_benchmark_counts_each_outcome(tmp_path):
    schemas = {
        "full": {"type": "boolean"},
        "part": {"type": "array", "items": {"const": 1}, "minItems": 1, "contains": {"const": 2}},
        "refused": {"type": "text"},
    }
    for name, schema in schemas.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(schema))
    result = subprocess.run([sys.executable, "-m", "perf", "json_schemas", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line in (
        "Accepted: 66.7% of 3 schemas",
        "Enforced in full: 33.3%",
        " 1 schemas taken as they are",
        " 2 outputs valid",
        " 2 outputs invalid and reported",
        " 0 outputs invalid and not reported",
    ):
        assert f"{line}\n" in result.stdout
