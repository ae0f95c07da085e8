"""Makes the shipped GPU model from archived trials. Run it from the root of a checkout; it needs no GPU.

python -m tuner.training.gpu_pretraining build/gpu-corpus.jsonl.xz build/gpu-check/trials.jsonl.xz
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from cost_model.prior import ANALYTICAL
from tensor_ir.errors import InputError
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import CUDA
from tuner.training.archive import Measured, merged, read_archive, write_archive
from tuner.training.evaluation import evaluate
from tuner.training.examples import examples_of
from tuner.training.shipping import remove_model, write_model

ARCHIVE = Path("training/cuda-trials.jsonl.xz")
_FOLDS = 5


def train(measured: Sequence[Measured]) -> None:
    """Prints the held-out scores, and ships a layer only if it ranks better than the estimate."""
    examples = examples_of(measured)
    evaluation = evaluate(examples, ANALYTICAL, _FOLDS, host_target().cores)
    print(
        f"{evaluation.trials:,} trials of {evaluation.workloads} workloads, {evaluation.folds} folds"
    )
    print("| model | rank correlation | top-1 regret | top-5 | top-8 |\n|---|---|---|---|---|")
    for name, judged in evaluation.models.items():
        print("| {} | {:.2f} | {:.0%} | {:.0%} | {:.0%} |".format(name, *judged.mean))
    estimate, trained = (judged.mean for judged in evaluation.models.values())
    if trained.rank_correlation > estimate.rank_correlation:
        write_model(CUDA.name, examples, measured)
    else:
        remove_model(CUDA.name)
        print("The layer ranks no better than the estimate, so none is shipped.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("added", nargs="*", type=Path, help=f"archives to add to {ARCHIVE} first")
    added = parser.parse_args().added
    for path in added:
        if not (path.is_file() and path.suffix == ".xz"):
            parser.error(f"{path} is no archive of trials, such as a trials.jsonl.xz")
    found = (entry for path in (ARCHIVE, *added) for entry in read_archive(path))
    measured = merged(entry for entry in found if entry.task.target.kind == CUDA.name)
    if added:
        write_archive(ARCHIVE, measured)
    try:
        train(measured)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
