"""Offers the search for someone else's kernel as ask and tell, with its trials stored."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from db.connection import Database
from db.studies import Result, Studies
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import whole_number
from tilewright.storage import Location, database_location
from tuner.budget import check_seed
from tuner.parameters.best import BestConfig
from tuner.parameters.space import ParameterSpace
from tuner.parameters.study import ParameterSearch

_MAX_ASKED, _MAX_NAME_CHARACTERS = 10_000, 1000


class Study(AbstractContextManager["Study"]):
    """A search over the parameters of a kernel that you measure yourself.

        with Study({"x": [8, 16, 32], "y": [8, 16]}, constraints=["x * y <= 256"]) as study:
            while configs := study.ask():
                study.tell(configs[0], measure(configs[0]))
            print(study.best)

    `configs` is a list of dicts, or `{name: values}`. With a `key`, which names the kernel and its
    problem, and a `device`, every trial is stored. A later study goes on from those of its device,
    and first tries the best of other devices.
    """

    def __init__(
        self,
        configs: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
        *,
        constraints: Sequence[str] = (),
        seed: int | None = 0,
        key: str | None = None,
        device: str | None = None,
        db: Location | None = None,
    ) -> None:
        space, seed = ParameterSpace(configs, constraints), check_seed(seed)
        is_stored = not (key is None and device is None and db is None)
        self._key, self._device = (
            (_name("key", key), _name("device", device)) if is_stored else ("", "")
        )
        self._database = Database(database_location(db)) if is_stored else None
        earlier = Studies(self._database).trials(self._key) if self._database else []
        self._search = ParameterSearch(space, seed, earlier, self._device)

    def __exit__(self, *_: object) -> None:
        if self._database:
            self._database.close()

    @property
    def best(self) -> BestConfig | None:
        """Gives the fastest configuration on this device, or None until one has run."""
        return self._search.best

    @property
    def trials(self) -> int:
        """Gives the number of results on this device, stored ones included."""
        return self._search.trials

    def ask(self, count: int = 1) -> list[dict[str, Any]]:
        """Gives up to `count` configurations not yet asked for, or none if it finds none."""
        return self._search.ask(whole_number("count", count, 1, _MAX_ASKED, InputError))

    def release(self, configs: Sequence[Mapping[str, Any]]) -> None:
        """Gives back configurations that will not be measured, so that the next `ask` has them."""
        self._search.release(configs)

    def tell(self, config: Mapping[str, Any], latency_s: float | None, detail: str = "") -> None:
        """Reports a latency in seconds, or None for a failure, whose cause may be the `detail`.

        A configuration keeps its first result.
        """
        config, latency_s = self._search.understood(config, latency_s)
        self._search.tell(config, latency_s)
        if self._database:
            result = Result(config, latency_s, str(detail))
            Studies(self._database).add_all(self._key, self._device, [result])


def _name(what: str, value: object) -> str:
    if not (
        isinstance(value, str) and value.isprintable() and 0 < len(value) <= _MAX_NAME_CHARACTERS
    ):
        raise InputError(
            f"storing a study needs both key and device, each one line of text; {what} is {shown(value)}"
        )
    return value
