"""Says where the time of a model's run goes, as a table or as JSON."""

from dataclasses import dataclass
from typing import Any

from tilewright_runtime.model.manifest import Step

_LONGEST_NAME = 48  # characters in the table; the JSON has whole names


@dataclass(frozen=True)
class LayerTime:
    """The median time that one layer took inside the whole model."""

    step: Step
    latency_s: float
    share: float  # of the sum over all layers

    @property
    def roofline_share(self) -> float | None:
        """The share of its time that the machine's peak rates account for, if they are known."""
        least_s = self.step.work.least_latency_s
        return least_s / self.latency_s if least_s is not None and self.latency_s else None

    def to_json(self) -> dict[str, Any]:
        work = self.step.work
        roofline = {
            "bound": work.bound,
            "least_latency_s": work.least_latency_s,
            "share": self.roofline_share,
        }
        return {
            "name": self.step.name,
            "latency_s": self.latency_s,
            "share": self.share,
            "match": self.step.match,
            "flops": work.flops,
            "bytes": work.moved_bytes,
            "roofline": roofline if work.bound else None,
        }


@dataclass(frozen=True, repr=False)
class Profile:
    """A profile has the time of each layer of a model. Printing it lists them, the slowest first."""

    name: str
    threads: int
    hardware: str  # as in `Model`
    runs: int  # over which each time is the median
    latency_s: float  # of one run, which on a GPU overlaps layers that are timed here one by one
    layers: tuple[LayerTime, ...]  # in running order

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "threads": self.threads,
            "hardware": self.hardware,
            "runs": self.runs,
            "latency_s": self.latency_s,
            "layers": [layer.to_json() for layer in self.layers],
        }

    def __repr__(self) -> str:
        title = (
            f"{self.name}: {self.latency_s * 1e3:.3f} ms in {len(self.layers)} layer(s) on "
            f"{self.hardware}, the median of {self.runs} run(s)"
        )
        slowest_first = sorted(self.layers, key=lambda layer: -layer.latency_s)
        rows = [_cells(layer) for layer in slowest_first]
        return "\n".join([title, *_aligned(rows)])


def _cells(layer: LayerTime) -> dict[str, str]:
    """Gives a layer's row of the table, by the headings of its columns."""
    step, name = layer.step, layer.step.name
    if len(name) > _LONGEST_NAME:  # exporters' names differ at their ends
        name = "..." + name[3 - _LONGEST_NAME :]

    def billions_a_second(count: int) -> str:
        return f"{count / layer.latency_s / 1e9:.1f}" if layer.latency_s else "-"

    cells = {
        "layer": name,
        "ms": f"{layer.latency_s * 1e3:.3f}",
        "share": f"{layer.share:.1%}",
        "match": step.match,
        "GFLOP/s": billions_a_second(step.work.flops),
        "GB/s": billions_a_second(step.work.moved_bytes),
    }
    if step.work.bound:
        cells["roofline"] = f"{layer.roofline_share or 0:.0%}"
        cells["bound"] = step.work.bound
    return cells


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    """Lays rows out under their headings, with the first column to the left and the rest to the right."""
    if not rows:
        return []
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    first_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "  ".join([first.ljust(first_width), *map(str.rjust, rest, widths)])
        for first, *rest in table
    ]
