"""`tilewright doctor`: tries each thing that tuning depends on, and says what is wrong."""

import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from tensor_ir.errors import TargetError, TuningError
from tilewright.cli import reports

# Each check imports what it tests, so that one broken library does not hide the other results.


def _python() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"{platform.python_version()} on {system}, NumPy {version('numpy')}"


def _llvm() -> str:
    from llvmlite import binding

    return f"LLVM {'.'.join(map(str, binding.llvm_version_info))} in llvmlite {version('llvmlite')}"


def _target() -> str:
    from tensor_ir.byte_sizes import format_bytes
    from tensor_ir.targets.host_cpu import host_target
    from tilewright_runtime.machine import available_memory_bytes

    return f"{host_target()}, {format_bytes(available_memory_bytes())} of memory available"


def _threads() -> str:
    from tilewright_runtime.cpu.openmp import find_openmp

    if openmp := find_openmp():
        return f"OpenMP from {openmp.name}"
    raise TuningError(
        "no OpenMP library, so kernels use one thread; install libgomp (macOS: libomp)"
    )


def _xgboost() -> str:
    import xgboost

    from cost_model.prior import shipped_prior

    layers = shipped_prior("cpu").layers
    trees = sum(layer.booster.num_boosted_rounds() for layer in layers)
    return f"XGBoost {xgboost.__version__}, with {trees} pretrained trees"


def _database(db: str | None) -> str:
    from db.soundness import require_whole
    from tilewright.storage import database_name, existing_database

    with existing_database(db) as database:
        if database is None:
            return f"{database_name(db)} (will be created)"
        require_whole(database)
        return database.name


def _lock() -> str:
    from measure.lock import lock_path, machine_lock

    with machine_lock(0) as is_free:
        return f"{lock_path()} ({'free' if is_free else 'a job is tuning now'})"


def _kernel(target: str = "cpu") -> str:
    from tensor_ir.task import Task
    from tensor_ir.trial import Status
    from tuner.backends import backend_for
    from tuner.spaces import space_for

    task = Task.parse({"op": "dense", "m": 67, "n": 131, "k": 53, "activation": "gelu"}, target)
    program = task.workload.program
    schedule = space_for(program, task.target).seeds()[0]
    with backend_for(task.target).measurer(program, task.target) as measurer:
        trial = next(measurer.measure([schedule], time.monotonic() + 60), None)
    if trial is None or trial.status is not Status.OK:
        raise TuningError(f"{trial.status}: {trial.detail}" if trial else "no result in a minute")
    return "a small layer compiled, ran in a child process and matched the reference"


def _gpu() -> str:
    """A GPU is optional, so only one that is there and does not work is a failure."""
    from tensor_ir.targets.host_gpu import host_gpu

    try:
        device = host_gpu()
    except TargetError as error:
        return f"none in use: {error}"
    return f"{device}: {_kernel('cuda')}"


def run_checks(db: str | None, as_json: bool) -> bool:
    checks: dict[str, Callable[[], str]] = {
        "python": _python,
        "compiler": _llvm,
        "target": _target,
        "threads": _threads,
        "cost model": _xgboost,
        "database": partial(_database, db),
        "lock": _lock,
        "kernel": _kernel,
        "gpu": _gpu,
    }
    outcomes: dict[str, tuple[bool, str]] = {}
    for name, check in checks.items():
        try:
            outcomes[name] = True, check()
        except Exception as error:  # whatever goes wrong is the finding
            outcomes[name] = False, str(error)
    healthy = all(ok for ok, _ in outcomes.values())
    if as_json:
        listed = [{"name": name, "ok": ok, "detail": text} for name, (ok, text) in outcomes.items()]
        print(reports.as_json({"ok": healthy, "checks": listed}))
    else:
        print(
            reports.table(
                {
                    name: f"{'ok' if ok else 'FAILED'}  {text}"
                    for name, (ok, text) in outcomes.items()
                }
            )
        )
    return healthy
