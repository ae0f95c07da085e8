"""Seeded samples of what users tune: layers of real networks at batch 1, from oneDNN's benchdnn tables.

python -m benchmarks.layers FOLDER --seed 1 > sample.json
python -m benchmarks.libraries sample.json --seconds 10
"""

import argparse
import csv
import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from tensor_ir.graph import build_graph
from tensor_ir.workload import Workload
from tuner.training.corpus import corpus

_Description: TypeAlias = dict[str, Any]

_MAX_FLOPS, _MAX_BYTES = 5e9, 256 * 2**20
_CONTRACTION_EVERY, _DOUBLE_EVERY = 6, 12  # layers


def main_shape(workload: Workload) -> list[int]:
    """The extents of the stage with the most points, in order of size."""
    stages = build_graph(workload.program).stages
    return sorted(max(stages, key=lambda stage: stage.points).extents.values())


def unseen_layers(folder: Path, count: int, seed: int) -> list[Workload]:
    descriptions = _layers(folder)
    random.Random(seed).shuffle(descriptions)
    return list(map(Workload.parse, itertools.islice(_unseen(descriptions), count)))


def wide_sample(folder: Path, seed: int, count: int) -> list[_Description]:
    """Layers that go round all networks, then contractions of high rank, then float64 products."""
    rng, layers = random.Random(seed), _layers(folder)
    rng.shuffle(layers)
    networks: dict[str, list[_Description]] = {}
    for layer in layers:
        layout = {"layout": rng.choice(["nchw", "nhwc"])} if layer["op"] == "conv2d" else {}
        networks.setdefault(layer["name"].partition(":")[0], []).append(layer | layout)
    in_turn = (one for turn in itertools.zip_longest(*networks.values()) for one in turn if one)
    doubles = (
        layer | {"name": f"{layer['name']}:float64", "dtype": "float64"}
        for layer in layers
        if layer["op"] == "matmul"
    )
    contractions = (_contraction(rng) for _ in itertools.count())
    kinds = (
        (in_turn, count),
        (contractions, count // _CONTRACTION_EVERY),
        (doubles, count // _DOUBLE_EVERY),
    )
    return [one for kind, own in kinds for one in itertools.islice(_unseen(kind), own)]


def _unseen(descriptions: Iterable[_Description]) -> Iterator[_Description]:
    """Those that are small enough, with no shape twice, and none that the shipped model was trained on."""
    seen = [main_shape(entry.workload) for entry in corpus()]
    for description in descriptions:
        workload = Workload.parse(description)
        size_bytes = sum(tensor.size_bytes for tensor in workload.inputs + workload.outputs)
        is_small = build_graph(workload.program).flops < _MAX_FLOPS and size_bytes < _MAX_BYTES
        if is_small and main_shape(workload) not in seen:
            seen.append(main_shape(workload))
            yield description


def _contraction(rng: random.Random) -> _Description:
    """Two tensors of rank 3 to 6, with their axes in any order, as in tensor networks."""
    letters = iter("abcdefghij")
    left, right, summed = ("".join(itertools.islice(letters, rng.randint(1, 3))) for _ in range(3))
    left, right = (own + next(letters, "") * (len(own + summed) < 3) for own in (left, right))
    first, second, result = (
        "".join(rng.sample(axes, len(axes)))
        for axes in (left + summed, right + summed, left + right)
    )
    sizes: dict[str, int] = {}
    for axes in (left, right, summed):
        typical = math.exp(rng.uniform(math.log(64), math.log(1500)) / len(axes))
        sizes |= {axis: round(typical * rng.uniform(0.7, 1.4)) for axis in axes}
    equation = f"{first},{second}->{result}"
    return {"op": "einsum", "name": equation, "equation": equation, "sizes": sizes}


def _layers(folder: Path) -> list[_Description]:
    convolutions = map(_convolution, _rows(folder / "benchdnn_conv.csv"))
    return [*convolutions, *map(_product, _rows(folder / "benchdnn_matmul.csv"))]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _convolution(row: dict[str, str]) -> dict[str, Any]:
    sizes = {key: int(row[key]) for key in ("c", "h", "w", "k", "r", "s", "groups")}
    return sizes | {
        "op": "conv2d",
        "name": row["name"] or row["set"],
        "pad": [int(row[f"pad_{side}"]) for side in ("top", "left", "bottom", "right")],
        "stride": [int(row["stride_h"]), int(row["stride_w"])],
        "dilation": [int(row["dilation_h"]), int(row["dilation_w"])],
    }


def _product(row: dict[str, str]) -> dict[str, Any]:
    sizes = {key: int(row[key]) for key in ("batch", "m", "n", "k")}
    return sizes | {"op": "matmul", "name": f"{row['set']}:{row['name']}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with benchdnn_conv.csv and benchdnn_matmul.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=60, help="a quarter as many others follow")
    options = parser.parse_args()
    print(json.dumps(wide_sample(options.folder, options.seed, options.layers), indent=1))


if __name__ == "__main__":
    main()
