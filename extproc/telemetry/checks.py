"""Named health checks. A failing one gives its cause and its remedy, and is logged once, when it begins to fail."""

from dataclasses import dataclass

import structlog

log = structlog.get_logger()
_SUBJECTS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    ok: bool
    detail: str


class Checks:
    def __init__(self) -> None:
        self._problems: dict[str, dict[str, str]] = {}

    def report(self, name: str, problem: str | None, subject: str = "") -> None:
        """State what is wrong with one subject of a check, such as an endpoint, or None if nothing is."""
        problems = self._problems.setdefault(name, {})
        about = {"check": name, "subject": subject} if subject else {"check": name}
        if problem is None:
            if problems.pop(subject, None) is not None:
                log.info("check passes again", **about)
            return
        if subject not in problems:
            log.warning("check fails", **about, detail=problem)
        problems[subject] = problem

    def forget(self, subject: str) -> None:
        for problems in self._problems.values():
            problems.pop(subject, None)

    def all(self) -> list[Check]:
        return [Check(name, not problems, _detail(problems)) for name, problems in sorted(self._problems.items())]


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
