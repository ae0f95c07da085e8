"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from model_graph.model import PRECISIONS
from tensor_ir.errors import InputError
from tensor_ir.fields import choice, flag, record, whole_number
from tilewright.locations import Location
from tuner.budget import Budget


@dataclass
class Options:
    """Options are the checked `options` of one `torch.compile`, which all its graphs share."""

    seconds: float | None = None  # what is left of the whole model's tuning budget
    db: Location | None = None
    server: str | None = None
    token: str | None = None
    tune_on_miss: bool = False
    threads: int | None = None
    max_shapes: int = 8
    report: bool = False
    precision: str = "float32"

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        options = Options(
            **record("options", given or {}, [], [f.name for f in fields(Options)], InputError)
        )
        options.seconds = None if options.seconds is None else Budget.parse(options.seconds).seconds
        whole_number("max_shapes", options.max_shapes, error=InputError)
        choice("precision", options.precision, PRECISIONS, InputError)
        flag("report", options.report, InputError)
        if flag("tune_on_miss", options.tune_on_miss, InputError) and not options.server:
            raise InputError(
                "tune_on_miss queues a job, so it needs a server; to tune here, give seconds"
            )
        if options.server and options.db:
            raise InputError("server and db exclude each other: the server has its own database")
        return options
