"""Named health checks, through which any component tells the operator what is wrong and how to fix it.

A check has a name, such as "events", and may have many subjects, such as one for each endpoint. It passes when no
subject has a problem. Components may report as often as they like, because only changes are logged. A failing check
never makes the replica unready.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import structlog

log = structlog.get_logger()

# These limits keep a check's detail short in a large pool.
_MAX_PROBLEMS_SHOWN = 3
_MAX_SUBJECTS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Check:
    """The current state of one check. A check that passes may still have hints in its detail."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One result of `kvpick doctor`. A warning means that routing works, but less well than it could."""

    name: str
    level: Literal["ok", "warning", "failure"]
    detail: str


class Checks:
    """The current problems of every check. A check exists from the first time that it is reported."""

    def __init__(self, pool: str = "") -> None:
        self._log_fields = {"pool": pool} if pool else {}
        self._problems: dict[str, dict[str, str]] = {}  # The keys are the check's name, and then the subject.
        self._hints: set[tuple[str, str]] = set()  # Each is the name and subject of a problem that is only a hint.

    def report(self, name: str, problem: str | None, subject: str = "", hint: bool = False) -> None:
        """State what is wrong with one subject of a check, or pass None if nothing is.

        A problem should give its cause and its fix. With `hint`, it is shown but does not fail the check.
        """
        problems = self._problems.setdefault(name, {})
        if problem is None and subject not in problems:
            return
        key = (name, subject)
        was_failing = subject in problems and key not in self._hints
        log_fields = {"check": name, **self._log_fields} | ({"subject": subject} if subject else {})

        if problem is None:
            del problems[subject]
            if was_failing:
                log.info("check passes again", **log_fields)
        else:
            if not hint and not was_failing:
                log.warning("check fails", **log_fields, detail=problem)
            elif subject not in problems:
                log.info("hint", **log_fields, detail=problem)
            problems[subject] = problem

        if problem and hint:
            self._hints.add(key)
        else:
            self._hints.discard(key)

    def forget(self, subject: str) -> None:
        """Drop every problem of a subject that no longer exists, such as an endpoint that left the pool."""
        for name, problems in self._problems.items():
            problems.pop(subject, None)
            self._hints.discard((name, subject))

    def failing_for(self, subject: str) -> list[str]:
        """The names of the checks that have a problem or a hint for this subject."""
        return [name for name, problems in self._problems.items() if subject in problems]

    def all(self) -> list[Check]:
        """Every check, sorted by name."""
        checks = []
        for name, problems in sorted(self._problems.items()):
            ok = all((name, subject) in self._hints for subject in problems)
            checks.append(Check(name, ok, _describe(problems)))
        return checks


class ScopedChecks(Checks):
    """Reports for one model or one worker. Its name begins each subject, so it cannot clear another's problem."""

    def __init__(self, checks: Checks, scope: str) -> None:
        super().__init__()
        self._checks = checks
        self._scope = scope
        self._reported: set[tuple[str, str]] | None = set()

    def report(self, name: str, problem: str | None, subject: str = "", hint: bool = False) -> None:
        if self._reported is not None:
            subject = f"{self._scope} {subject}".strip()
            self._reported.add((name, subject))
            self._checks.report(name, problem, subject, hint)

    def close(self) -> None:
        """Drop its problems, and ignore what requests that are still running report later."""
        for name, subject in self._reported or ():
            self._checks.report(name, None, subject)
        self._reported = None


class EveryPoolsChecks(Checks):
    """Reports a problem of the whole replica to each of its pools."""

    def __init__(self, of_each_pool: Sequence[Checks]) -> None:
        super().__init__()
        self._of_each_pool = of_each_pool

    def report(self, name: str, problem: str | None, subject: str = "", hint: bool = False) -> None:
        for checks in self._of_each_pool:
            checks.report(name, problem, subject, hint)


def _describe(problems: dict[str, str]) -> str:
    """One text for all of a check's problems. Subjects that have the same problem are listed together before it."""
    subjects_by_problem: dict[str, list[str]] = {}
    for subject, problem in problems.items():
        subjects_by_problem.setdefault(problem, []).append(subject)

    sentences = []
    for problem, subjects in list(subjects_by_problem.items())[:_MAX_PROBLEMS_SHOWN]:
        if not subjects[0]:
            # The problem was reported with no subject, so it is about the check as a whole.
            sentences.append(problem)
            continue
        listed = ", ".join(subjects[:_MAX_SUBJECTS_SHOWN])
        if len(subjects) > _MAX_SUBJECTS_SHOWN:
            listed += f" and {len(subjects) - _MAX_SUBJECTS_SHOWN} more"
        sentences.append(f"{listed}: {problem}")
    return " ".join(sentences)
