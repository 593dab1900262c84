import re

from click.testing import CliRunner

from perf.engine import speculation


def test_the_benchmark_compares_each_case_with_and_without_drafts(tiny_model):
    arguments = ["--model", str(tiny_model), "--target", str(tiny_model), "--runs", "1", "--max-tokens", "8"]
    output = CliRunner().invoke(speculation.main, arguments, catch_exceptions=False).stdout
    rows = re.findall(r"^\| (\w+) \| (\w+) \| [\d.]+ \(.*\| (\d+) of (\d+) \|", output, re.MULTILINE)
    assert [row[0] for row in rows if row[1] == "NGram"] == ["edit", "quote", "prose", "W1", "W2"]
    assert [row for row in rows if row[1] == "DraftTarget"] == [
        (name, "DraftTarget", "1", "1") for name in ("edit", "prose")
    ]
