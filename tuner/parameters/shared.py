"""A study whose state is in the database, so that any number of callers and replicas can share it."""

from collections.abc import Iterable, Mapping
from typing import Any

from db.studies import Config, Result, Studies
from tuner.parameters.space import ParameterSpace
from tuner.parameters.study import ParameterSearch


class SharedStudy:
    """One replica's view of a study that was defined over REST."""

    def __init__(self, studies: Studies, definition: Mapping[str, Any]) -> None:
        self._studies, self._key, self._device = studies, definition["key"], definition["device"]
        self._space = ParameterSpace(definition["configs"], definition["constraints"])
        trials = studies.trials_after(self._key, 0)
        self._last_id = max(trials, default=0)
        self._search = ParameterSearch(
            self._space, definition["seed"], trials.values(), self._device
        )

    def status(self) -> dict[str, Any]:
        self._catch_up()
        best = self._search.best
        progress = {"trials": self._search.trials, "best": best and best._asdict()}
        return {"key": self._key, "device": self._device} | progress

    def ask(self, count: int, hold_s: float) -> list[Config]:
        """Gives configurations that no other caller holds, starting with those whose hold has ended."""
        self._catch_up()
        self._search.await_results(self._studies.asked(self._key, self._device, is_held=True))
        abandoned = self._studies.asked(self._key, self._device, is_held=False)
        offered, given = self._search.await_results(abandoned)[:count], list[Config]()
        while len(given) < count and (offered := offered or self._search.ask(count - len(given))):
            given += self._studies.hold(self._key, self._device, offered, hold_s)
            offered = []
        return given

    def tell(self, results: Iterable[Result]) -> None:
        """Stores results. If one of them is bad, none is taken."""
        understood = [
            Result(*self._search.understood(config, latency_s), detail)
            for config, latency_s, detail in results
        ]
        self._studies.add_all(self._key, self._device, understood)

    def release(self, configs: Iterable[Config]) -> None:
        understood = [self._search.understood(config, None)[0] for config in configs]
        self._studies.release(self._key, self._device, understood)

    def _catch_up(self) -> None:
        """Tells the search of the trials that were stored since it last looked."""
        trials = self._studies.trials_after(self._key, self._last_id)
        self._last_id = max(trials, default=self._last_id)
        self._search.catch_up(trials.values())
