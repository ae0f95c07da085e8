"""The options that several commands share."""

import time
from pathlib import Path
from typing import Annotated

import typer

STARTED = time.monotonic()  # a budget includes the time that loading takes

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD...",
        help="An op with its parameters (matmul m=512 n=512 k=512), a JSON file, or - for stdin.",
    ),
]
TargetName = Annotated[
    str,
    typer.Option(
        "--target",
        help="cpu or cuda (this machine's), cpu:avx2, cpu:avx512, cpu:neon, cuda:a100, cuda:h100, "
        "cuda:l4, cuda:rtx4090, a worker's id, or a file from `target --json`.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(help="At most so many. Default: the target's usable cores.")
]
Db = Annotated[
    str | None,
    typer.Option(
        help="A file or an SQLAlchemy URL. Default: $TILEWRIGHT_DB, else your data folder."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Seconds = Annotated[float | None, typer.Option(help="Wall time. Default: 10, without --trials.")]
Trials = Annotated[int | None, typer.Option(help="How many candidates to try.")]
Seed = Annotated[int, typer.Option(help="Of the search.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ask this server, with the token in $TILEWRIGHT_TOKEN."),
]
Priority = Annotated[int, typer.Option(help="With --server: higher runs first.")]
ClusterAddress = Annotated[
    str | None,
    typer.Option("--cluster", metavar="ADDRESS", help="Measure on this cluster's workers."),
]
Certificates = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER", envvar="TILEWRIGHT_CERTIFICATES", help="The cluster's, for mutual TLS."
    ),
]
Format = Annotated[
    str | None,
    typer.Option(help="Export as json, c, cuda, llvm, numba, tvm, halide, mlir or triton."),
]
Output = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Write the export's files there.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SIZE",
        help="A model's symbolic size: a number, a range like 1..512 or a formula.",
    ),
]
