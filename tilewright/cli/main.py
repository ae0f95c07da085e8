"""The commands and their options. Each imports its work late, so that `--help` is instant."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tilewright import __version__
from tilewright.cli import service_commands
from tilewright.cli.options import (
    Certificates,
    ClusterAddress,
    Db,
    Dims,
    Format,
    Json,
    Output,
    Priority,
    Quiet,
    Seconds,
    Seed,
    Server,
    TargetName,
    Threads,
    Trials,
    Words,
)
from tilewright.cli.streams import Streams
from tilewright.shadowing import refuse_shadowed_packages

_SIGNALLED = 128  # plus a signal's number is the exit status that shells report for it

app = typer.Typer(
    help="Tune tensor kernels, and look up the best schedules.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


@contextmanager
def _tuning_command(is_silent: bool) -> Iterator[None]:
    """SIGTERM and SIGHUP end the command as Ctrl-C does, but with their own exit status.

    A silent command's reader is a program, which finds in the JSON what a warning would say.
    """
    from tuner.signals import signals_as_interrupts

    if is_silent:
        logging.getLogger("tilewright").setLevel(logging.ERROR)
    with signals_as_interrupts() as received:
        try:
            yield
        except KeyboardInterrupt:
            received.append(signal.SIGINT)
        except typer.Exit:
            if not received:
                raise
    if received:
        raise typer.Exit(_SIGNALLED + received[0])


@app.command()
def tune(
    words: Words,
    seconds: Seconds = None,
    trials: Trials = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    seed: Seed = 0,
    db: Db = None,
    server: Server = None,
    priority: Priority = 0,
    cluster: ClusterAddress = None,
    certificates: Certificates = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Search for the fastest kernel, and store it."""
    from tilewright.cli import inputs, tuning
    from tilewright.cli.request import Request

    workload = inputs.read_workload(words)
    request = Request.parse(
        seconds, trials, target, threads, seed, db, server, priority, cluster, certificates
    )
    with _tuning_command(as_json and quiet):
        raise typer.Exit(tuning.tune(workload, request, as_json, quiet))


@app.command()
def batch(
    file: Annotated[
        str, typer.Argument(help="JSON, JSON Lines, YAML, CSV, TSV or ONNX; - for stdin.")
    ],
    seconds: Seconds = None,
    trials: Trials = None,
    op: Annotated[str | None, typer.Option(help="For rows that have none.")] = None,
    dim: Dims = None,
    check: Annotated[
        bool, typer.Option("--check", help="First compare a model's workloads with ONNX Runtime.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the workloads.")] = False,
    target: TargetName = "cpu",
    threads: Threads = None,
    seed: Seed = 0,
    db: Db = None,
    server: Server = None,
    priority: Priority = 0,
    detach: Annotated[bool, typer.Option("--detach", help="With --server: do not wait.")] = False,
    cluster: ClusterAddress = None,
    certificates: Certificates = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    format: Format = None,
    output: Output = None,
    quiet: Quiet = False,
) -> None:
    """Tune many workloads under one budget."""
    from tilewright.cli import batch_listing, batch_table
    from tilewright.cli.request import INTERRUPTED, Request

    style = batch_table.style(as_json, as_csv)
    request = Request.parse(
        seconds, trials, target, threads, seed, db, server, priority, cluster, certificates
    )
    if (format is None) != (output is None) or (format and detach):
        raise typer.BadParameter("a library needs both --format and --output, and no --detach")
    if format is not None:
        from codegen.exports import check_format

        check_format(format)
    listing, status = batch_listing.read(file, op, dim or [], check), 0
    if dry_run:
        print(batch_listing.report(listing, as_json))
    else:
        from tilewright.cli import batches

        with _tuning_command(as_json and quiet):
            status = batches.run(listing.entries, request, style, detach, quiet, file)
    if format and output and status != INTERRUPTED:
        from tilewright.cli import commands

        commands.export_library(
            listing.entries, commands.Source(target, threads, db, server), format, output
        )
    raise typer.Exit(status)


@app.command("compile")
def compile_model(
    file: Annotated[Path, typer.Argument(help="An ONNX model.")],
    dim: Dims = None,
    expected: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help="Usual values of a range, like 12,20,45."),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="To tune for. Default: no tuning.")] = None,
    format: Annotated[
        str, typer.Option(help="tw for a file that `run` loads, or c for a library in a folder.")
    ] = "tw",
    output: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Default: the model's name, with .tw for a file."),
    ] = None,
    precision: Annotated[
        str, typer.Option(help="float32, bfloat16, int8, int4, or tf32 for a GPU's tensor cores.")
    ] = "float32",
    sample: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE", help="An input, as .npy, to measure a precision's error on."
        ),
    ] = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    db: Db = None,
    server: Server = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Compile a whole model into one native program, check it, and save it."""
    from tilewright.cli import inputs, whole_models
    from tuner.batch_files.batch_file import parse_expected_sizes, parse_sizes

    with _tuning_command(as_json and quiet):
        whole_models.compile_file(
            file, format, output, as_json, dims=parse_sizes(dim or []), seconds=seconds,
            target=inputs.target_description(target), threads=threads, db=db, server=server,
            token=None, precision=precision, progress=not quiet,
            expected=parse_expected_sizes(expected or []),
            sample=whole_models.read_inputs(sample) if sample else None,
        )  # fmt: skip


@app.command("run")
def run_model(
    file: Annotated[Path, typer.Argument(help="A model that `compile` saved.")],
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME=FILE", help="An input, as .npy.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write each output there, as .npy.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show each layer's time.")] = False,
    as_json: Json = False,
) -> None:
    """Run a saved model, and say how long that takes."""
    from tilewright.cli import whole_models

    whole_models.run_file(file, inputs or [], output, profile, as_json)


@app.command()
def lookup(
    words: Words,
    format: Format = None,
    output: Output = None,
    prefix: Annotated[
        str | None, typer.Option(help="Of an export's symbols. Default: from the name.")
    ] = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    db: Db = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Give the stored schedule, else an adapted or a predicted one."""
    from tilewright.cli import commands, inputs

    commands.lookup(
        inputs.read_workload(words),
        commands.Source(target, threads, db, server),
        format,
        prefix,
        output,
        as_json,
    )


@app.command()
def explain(
    words: Words,
    show: Annotated[
        str | None,
        typer.Option(help="Print only: program, graph, plan, ir, llvm, assembly, cuda or example."),
    ] = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    db: Db = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Say what a schedule does, what limits it, and how to call it."""
    from tilewright.cli import commands, inputs

    commands.explain(
        inputs.read_workload(words), commands.Source(target, threads, db, server), show, as_json
    )


@app.command()
def target(
    name: Annotated[str, typer.Argument(help="cpu, cuda, a preset or a file.")] = "cpu",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Describe this machine, or another target."""
    from tilewright.cli import inputs, reports

    described = inputs.read_target(name, threads)
    print(reports.as_json(described.to_json()) if as_json else reports.target_report(described))


study = typer.Typer(help="Tune any program's parameters.", no_args_is_help=True)
app.add_typer(study, name="study")


@study.command("run")
def run_study(
    file: Annotated[Path, typer.Argument(help="YAML with the parameters and the commands.")],
    seconds: Seconds = None,
    trials: Trials = None,
    name: Annotated[str | None, typer.Option(help="Of the study; a new one starts afresh.")] = None,
    device: Annotated[
        str | None, typer.Option(help="What the times are for. Default: this processor.")
    ] = None,
    seed: Seed = 0,
    db: Db = None,
    server: Server = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Build, run and time a program under many settings, and go on from its stored trials."""
    from tilewright.cli import study_runs
    from tuner.budget import Budget

    budget = Budget.parse(seconds, trials)
    with _tuning_command(as_json and quiet):
        status = study_runs.run(file, budget, name, device, seed, db, server, as_json, quiet)
        raise typer.Exit(status)


model = typer.Typer(help="Train and judge the cost model.", no_args_is_help=True)
app.add_typer(model, name="model")
Kind = Annotated[str, typer.Option(help="The kind of hardware: cpu or cuda.")]


@model.command("train")
def train_model(kind: Kind = "cpu", db: Db = None, as_json: Json = False) -> None:
    """Train on all stored trials, and keep the result if it ranks unseen workloads as well."""
    from tilewright.cli import model_commands

    model_commands.train(kind, db, as_json)


@model.command("eval")
def evaluate_model(
    kind: Kind = "cpu",
    folds: Annotated[int, typer.Option(min=2, max=100, help="Of whole workloads.")] = 5,
    plots: Annotated[str | None, typer.Option(metavar="FOLDER", help="Also draw plots.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show how well each model ranks the stored trials of workloads that it has not seen."""
    from tilewright.cli import model_commands

    model_commands.evaluate(kind, folds, plots, db, as_json)


@app.command()
def doctor(db: Db = None, as_json: Json = False) -> None:
    """Check that everything needed for tuning works here."""
    from tilewright.cli.doctor import run_checks

    raise typer.Exit(0 if run_checks(db, as_json) else 1)


service_commands.add_to(app)


def main() -> None:
    # This process only plans and learns; idle pools must not spin while a child is timing.
    if sys.argv[1:2] != ["study"]:  # a study's commands must get the user's own environment
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    streams = Streams()
    status = _run_command()
    has_arrived = streams.finish()
    sys.exit(status or int(not has_arrived))


def _run_command() -> int | str | None:
    """Gives the exit status. What goes wrong outside Tilewright is one line, never a traceback."""
    try:
        refuse_shadowed_packages()
        from cost_model.xgboost_import import claim_process
        from tensor_ir.errors import InputError, TilewrightError

        claim_process()
        try:
            app(prog_name="tilewright")
        except TilewrightError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
    except SystemExit as ending:
        return ending.code
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except (ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
