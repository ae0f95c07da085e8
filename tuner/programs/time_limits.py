"""Decides how long a study's command may take, where its file does not say."""

import statistics

_PATIENCE = 10  # a command may take so many times as long as it usually has
_FIRST_SHARE = 0.2  # of the budget, until the command has once succeeded
_FIRST_S = 60.0  # the same, under a budget in trials alone


class TimeLimit:
    """The limit of one command: the stated one, or else one that follows from its earlier runs.

    Until it has succeeded, the limit is a guess, which doubles whenever it proves too short.
    """

    def __init__(self, stated_s: float | None, least_s: float, budget_s: float | None) -> None:
        self._stated_s, self._least_s = stated_s, least_s
        self._guess_s = _FIRST_SHARE * budget_s if budget_s else _FIRST_S
        self._taken_s: list[float] = []

    @property
    def is_guess(self) -> bool:
        return self._stated_s is None and not self._taken_s

    @property
    def seconds(self) -> float:
        if self.is_guess:
            return self._guess_s
        return self._stated_s or max(self._least_s, _PATIENCE * statistics.median(self._taken_s))

    def succeeded(self, wall_s: float) -> None:
        self._taken_s.append(wall_s)

    def expired(self) -> None:
        self._guess_s *= 2
