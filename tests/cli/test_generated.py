from pathlib import Path

from tools.generate import generated_files


def test_the_committed_copies_are_fresh():
    root = Path(__file__).parents[2]
    stale = [name for name, text in generated_files().items() if (root / name).read_text(encoding="utf-8") != text]
    assert not stale, "run scripts/generate"
