"""A ratio over the recent past."""


class RecentRatio:
    def __init__(self, memory: int) -> None:
        """An observation fades over about `memory` later ones."""
        self._keep = 1 - 1 / memory
        self.part = self.whole = 0.0

    @property
    def value(self) -> float | None:
        return self.part / self.whole if self.whole else None

    def add(self, part: float, whole: float) -> None:
        self.part = self.part * self._keep + float(part)
        self.whole = self.whole * self._keep + float(whole)
