"""How well the cost model picks among archived trials, on hardware and programs that it has not seen.

python -m benchmarks.held_out

Each row leaves one processor or one family of programs out of the training, and is scored on just that.
Nothing is timed. A regret is how much slower the best of the first picks is than the best trial.
"""

from collections.abc import Callable, Sequence

from benchmarks.tables import print_header, print_row
from cost_model.prior import ANALYTICAL
from cost_model.scoring import can_score, mean_score, score
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tuner.training.archive import read_archive
from tuner.training.corpus import family_of
from tuner.training.examples import examples_of
from tuner.training.pretraining import ARCHIVE
from tuner.training.refreshing import Examples, extended


def leave_each_out(examples: Sequence[Examples], group_of: Callable[[Task], str]) -> None:
    """Prints a row for each group, with the regrets of the estimate and of a model of the others."""
    for group in sorted({group_of(own.task) for own in examples}):
        others = [own for own in examples if group_of(own.task) != group]
        judging = [o.sample for o in examples if group_of(o.task) == group and can_score(o.sample)]
        priors = ANALYTICAL, extended(ANALYTICAL, "pretrained", others, host_target().cores)
        scores = [mean_score([score(prior, sample) for sample in judging]) for prior in priors]
        print_row(
            group, len(judging), *(f"{s.top1_regret:.0%}, {s.top8_regret:.0%}" for s in scores)
        )


def main() -> None:
    examples = examples_of(read_archive(ARCHIVE))
    print_header("left out", "tasks", "the estimate's regret for 1 pick, and for 8", "the model's")
    leave_each_out(examples, lambda task: task.target.design)
    leave_each_out(examples, lambda task: family_of(task.workload))


if __name__ == "__main__":
    main()
