"""The report file. Tasks that run side by side each write a section, and the file is rewritten whenever one grows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from perf.gpu.stages import Task


class Outcome(NamedTuple):
    verdict: Literal["passed", "skipped", "FAILED"]
    cause: str = ""


@dataclass
class Section:
    task: Task
    path: Path
    outcome: Outcome | None = None
    took_s: float = 0
    printed_lines: int = 0

    def end(self, outcome: Outcome, took_s: float) -> None:
        self.outcome, self.took_s = outcome, took_s
        with self.path.open("a") as file:
            if outcome.cause:
                print(f"\n{outcome.cause}", file=file)
            print(
                f"\nIt {_IN_WORDS[outcome.verdict]} after {took_s:.0f} s (estimate: {self.task.estimate_s} s).",
                file=file,
            )

    def lines(self) -> list[str]:
        """Returns those that are complete."""
        return self.path.read_text(errors="replace").split("\n")[:-1]


_IN_WORDS = {"passed": "passed", "skipped": "was skipped", "FAILED": "FAILED"}


class Report:
    def __init__(self, path: Path, scratch: Path) -> None:
        self._path, self._scratch = path, scratch
        self._sections: list[Section] = []
        self._written = ""

    @property
    def has_failures(self) -> bool:
        return any(section.outcome and section.outcome.verdict == "FAILED" for section in self._sections)

    def add_section(self, task: Task) -> Section:
        section = Section(task, self._scratch / f"section-{len(self._sections)}.md")
        section.path.touch()
        self._sections.append(section)
        return section

    def update(self) -> None:
        """Prints the new lines, each after its task's label, and rewrites the file."""
        text = f"# GPU check\n\n{self.summary()}\n"
        for section in self._sections:
            lines = section.lines()
            for line in filter(None, lines[section.printed_lines :]):
                print(f"[{section.task.label}] {line}", flush=True)
            section.printed_lines = len(lines)
            if lines:
                text += f"\n## {section.task.label}\n\n" + "\n".join(lines).strip() + "\n"
        if text != self._written:
            self._path.write_text(text)
            self._written = text

    def summary(self) -> str:
        """One line for each part, and one more for each of its tasks that did not pass."""
        lines = ["## Summary", ""]
        for part in dict.fromkeys(section.task.part for section in self._sections):
            own = [section for section in self._sections if section.task.part == part]
            verdicts = [section.outcome.verdict if section.outcome else "not finished" for section in own]
            worst = next(each for each in ("FAILED", "not finished", "skipped", "passed") if each in verdicts)
            lines.append(f"- {part}: {worst} in {sum(section.took_s for section in own):.0f} s")
            for section, verdict in zip(own, verdicts, strict=True):
                if len(own) > 1 and verdict in ("FAILED", "skipped"):
                    lines.append(f"  - {section.task.label} {_IN_WORDS[verdict]}")
        return "\n".join(lines)
