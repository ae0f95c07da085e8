"""Measures every headline figure on this machine, and writes them as one report.

python -m benchmarks.headline DATA_FOLDER
python -m benchmarks.headline DATA_FOLDER --only suite prediction

It takes over two hours on two cores, and nothing else may run. Each part is saved as it ends, so the
same command goes on after a stop or a failure. DATA_FOLDER holds benchdnn_conv.csv and
benchdnn_matmul.csv, and the measured spaces in replay/.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.plots import draw_speedups
from tensor_ir.targets.host_cpu import host_target

REPORT, _MACHINE = "report.md", "machine.json"
_MODELS = "resnet50 mobilenetv2 efficientnet-b0 minilm bert-base dinov2-small detr wav2vec2"
_FILES = " ".join(f"{{output}}/models/{name}.onnx" for name in _MODELS.split())
_EXPORTING = f"onnx_models {{output}}/models {_MODELS} > {{output}}/exported.txt"
_TEN_SECONDS = "--seconds 10 --rounds 4"


class Part(NamedTuple):
    """A part is one section of the report. Its commands are modules of this package, with arguments.

    The last command prints the figures. Those before it prepare files, and end in `> FILE`.
    """

    title: str
    commands: tuple[str, ...]


PARTS = {
    "suite": Part("The suite", (f"libraries {_TEN_SECONDS} --output {{output}}/suite.json",)),
    "layers": Part("Layers of real networks", (
        "layers {data} --seed 3 --layers 24 > {output}/sample.json",
        f"libraries {{output}}/sample.json {_TEN_SECONDS} --output {{output}}/layers.json",
    )),
    "programs": Part("Programs that no rule was written for", (
        f"libraries programs --peers numpy {_TEN_SECONDS} --output {{output}}/programs.json",
    )),
    "models": Part("Whole models", (_EXPORTING, f"whole_models {_FILES}")),
    "tuned-models": Part("Whole models, tuned", (_EXPORTING, f"whole_models {_FILES} --seconds 60")),
    "lengths": Part("Sizes that change", ("ranges --seconds 30 --each-seconds 5",)),
    "sentences": Part("Sentences of mixed lengths", ("sentences onnx minilm bert-base --seconds 60",)),
    "low-precision": Part("Low precision", ("low_precision",)),
    "loops": Part("Plain loops", ("polybench",)),
    "prediction": Part("With little or no tuning", (
        "prediction {data} --seed 13 --layers 20 --keep {output}/winners",
    )),
    "ablation": Part("What pretraining is worth", ("ablation",)),
    "held-out": Part("On unseen hardware and programs", ("held_out",)),
    "lookups": Part("The cost of a lookup", ("model_costs lookups scoring",)),
    "overheads": Part("The tuner", ("overheads",)),
    "replay": Part("Tuning someone else's kernel", ("replay {data}/replay",)),
    "service": Part("The service", ("service",)),
}  # fmt: skip


def run_part(name: str, data: Path, output: Path) -> None:
    """Runs those commands of a part whose files are missing. One that fails raises CalledProcessError.

    What a command prints can be watched in a `.partial` file, which is renamed when it has ended well.
    """
    *preparing, measuring = PARTS[name].commands
    for command in (*preparing, f"{measuring} > {{output}}/{name}.md"):
        module, *words, _, file = (
            word.format(data=data, output=output) for word in command.split()
        )
        if Path(file).exists():
            continue
        print(
            f"{time.strftime('%H:%M')} {shlex.join([module, *words])}", file=sys.stderr, flush=True
        )
        partial = Path(f"{file}.partial")
        with partial.open("wb") as printed:
            arguments = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{module}", *words]
            subprocess.run(arguments, stdout=printed, check=True)
        partial.replace(file)


def write_report(output: Path) -> None:
    """Joins the parts that are done, each with its command, and with a plot if it has ratios."""
    sections = [f"# Figures on {host_target()}"]
    for name, part in PARTS.items():
        if (saved := output / f"{name}.md").exists():
            command = part.commands[-1].format(data="DATA", output=".")
            sections += [
                f"## {part.title}",
                f"`benchmarks.{command}`",
                saved.read_text("utf-8").strip(),
            ]
            if (figures := output / f"{name}.json").exists():
                draw_speedups(json.loads(figures.read_bytes()), figures.with_suffix(".png"))
                sections.append(f"![Speed over the fastest peer]({name}.png)")
    (output / REPORT).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("build/headline"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is no folder")
    options.output.mkdir(parents=True, exist_ok=True)
    machine, recorded = json.dumps(host_target().to_json()), options.output / _MACHINE
    if recorded.exists() and recorded.read_text() != machine:
        parser.error(f"{options.output} has figures from another machine; give another --output")
    recorded.write_text(machine)
    failed = []
    for name in options.only:
        try:
            run_part(name, options.data, options.output)
        except subprocess.CalledProcessError:
            failed.append(name)
    write_report(options.output)
    print(f"The figures are in {options.output / REPORT}.")
    if failed:
        parser.exit(
            1,
            f"error: these parts failed, and the next run tries them again: {', '.join(failed)}\n",
        )


if __name__ == "__main__":
    main()
