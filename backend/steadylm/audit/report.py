"""The audit's report: a table with a row for each condition and kind of sampling, and then what it adds up to."""

from collections.abc import Iterator, Sequence

from steadylm.audit.answers import Difference, compare
from steadylm.audit.conditions import Condition, Trial
from steadylm.system.errors import short_repr

_ROW = "{:<24}{:<10}{:>9}{:>14}{:>15}{:>13}{:>13}"
TABLE_HEADER = _ROW.format(
    "Condition", "Sampling", "Changed", "Text changed", "First logprob", "First token", "Largest gap"
)


def table_rows(condition: Condition) -> Iterator[str]:
    """The two "first" columns have the earliest position in any answer, counted from 1."""
    for sampling, is_greedy in (("greedy", True), ("seeded", False)):
        trials = [trial for trial in condition.trials if (trial.probe.seed is None) == is_greedy]
        differences = _differences(trials)
        gap = max((each.max_logprob_gap for each in differences), default=0)
        yield _ROW.format(
            condition.name,
            sampling,
            f"{len(differences)} of {len(trials)}",
            sum(each.changes_output for each in differences),
            _earliest([each.first_logprob for each in differences]),
            _earliest([each.first_token for each in differences]),
            f"{gap:.2g}" if gap else "-",
        )


def count_changed(conditions: Sequence[Condition]) -> int:
    return sum(len(_differences(condition.trials)) for condition in conditions)


def summary(conditions: Sequence[Condition]) -> Iterator[str]:
    """Yields an example of each condition that changed a text, and what limits the audit's meaning."""
    for condition in conditions:
        if changed := [each for each in _differences(condition.trials) if each.first_character is not None]:
            earliest = min(changed, key=lambda each: each.first_character or 0)
            expected, found = earliest.continuations
            yield (
                f"{condition.name}: after {earliest.first_character} equal characters,"
                f" a text went on with {found!r} instead of {expected!r}."
            )
    trials = [trial for condition in conditions for trial in condition.trials]
    answers = [answer for trial in trials for answer in (trial.reference, trial.answer)]
    if not any(token.logprob is not None for answer in answers for token in answer.tokens):
        yield "The server returned no logprobs, so only texts were compared. A small drift may not show in them."
    if not any(answer.cached_tokens for answer in answers):
        yield "The server reported no cached tokens, so its prefix cache may be off."
    if len(fingerprints := sorted({answer.system_fingerprint or "" for answer in answers})) > 1:
        yield f"The responses had {len(fingerprints)} values of system_fingerprint: {short_repr(fingerprints, 200)}."
    yield f"{count_changed(conditions)} of {len(trials)} answers changed."


def _differences(trials: Sequence[Trial]) -> list[Difference]:
    return [difference for trial in trials if (difference := compare(trial.reference, trial.answer))]


def _earliest(positions: Sequence[int | None]) -> str:
    known = [position for position in positions if position is not None]
    return str(min(known) + 1) if known else "-"
