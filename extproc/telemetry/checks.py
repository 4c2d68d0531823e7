"""Named health checks. A failing one gives its cause and its remedy, and is logged once, when it begins to fail."""

from dataclasses import dataclass
from typing import Literal

import structlog

log = structlog.get_logger()
_SUBJECTS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True, slots=True)
class Finding:
    """What an examination found. With a warning routing works, but less well than it could."""

    name: str
    level: Literal["ok", "warning", "failure"]
    detail: str


class Checks:
    def __init__(self) -> None:
        self._problems: dict[str, dict[str, str]] = {}
        self._hints: set[tuple[str, str]] = set()

    def report(self, name: str, problem: str | None, subject: str = "", only_a_hint: bool = False) -> None:
        """State what is wrong with one subject of a check, such as an endpoint, or None if nothing is.

        A hint is shown in the same way, and does not fail the check.
        """
        problems, key = self._problems.setdefault(name, {}), (name, subject)
        if problem is None and subject not in problems:
            return
        about = {"check": name, "subject": subject} if subject else {"check": name}
        failed = subject in problems and key not in self._hints
        if problem is None:
            del problems[subject]
            if failed:
                log.info("check passes again", **about)
        else:
            if not only_a_hint and not failed:
                log.warning("check fails", **about, detail=problem)
            elif subject not in problems:
                log.info("hint", **about, detail=problem)
            problems[subject] = problem
        (self._hints.add if problem and only_a_hint else self._hints.discard)(key)

    def forget(self, subject: str) -> None:
        for name, problems in self._problems.items():
            problems.pop(subject, None)
            self._hints.discard((name, subject))

    def failing_for(self, subject: str) -> list[str]:
        return [name for name, problems in self._problems.items() if subject in problems]

    def all(self) -> list[Check]:
        return [
            Check(name, all((name, subject) in self._hints for subject in problems), _detail(problems))
            for name, problems in sorted(self._problems.items())
        ]


def _detail(problems: dict[str, str]) -> str:
    """Subjects with the same problem share a sentence."""
    subjects: dict[str, list[str]] = {}
    for subject, problem in problems.items():
        subjects.setdefault(problem, []).append(subject)
    sentences = []
    for problem, names in list(subjects.items())[:_SUBJECTS_SHOWN]:
        more = f" and {len(names) - _SUBJECTS_SHOWN} more" if len(names) > _SUBJECTS_SHOWN else ""
        sentences.append(f"{', '.join(names[:_SUBJECTS_SHOWN])}{more}: {problem}" if names[0] else problem)
    return " ".join(sentences)
