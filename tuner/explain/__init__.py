"""Explains a schedule. `tilewright explain` and the dashboard both show what `explanation` gives.

- `quantities` counts a plan's work and memory, and places it on the roofline.
- `figures` puts those numbers into sentences, after where the schedule comes from.
- `choices` says what the schedule does, and `rewrites` what each rewrite does to speed and accuracy.
- `notation` is the key to a printed loop nest, and `calling` shows how to call the kernel.
"""

from typing import Any

from tensor_ir.trial import Roofline
from tuner.answer import Answer
from tuner.explain.calling import calling
from tuner.explain.choices import choices
from tuner.explain.figures import figures
from tuner.explain.notation import key_to
from tuner.explain.quantities import quantities


def explanation(answer: Answer, roofline: Roofline | None) -> dict[str, Any]:
    """Gives the data of `tilewright explain`. Nothing under "estimated" has been measured."""
    if answer.schedule.loops:
        from tuner.loops import explaining  # only loops need isl

        counted, chosen = explaining.quantities(answer), explaining.choices(answer)
    else:
        counted, chosen = quantities(answer, roofline), choices(answer)
    loop_nest = answer.loop_nest
    return counted | {
        "figures": figures(answer, counted),
        "choices": chosen,
        "loop_nest": loop_nest,
        "key": key_to(loop_nest),
        "calling": calling(answer),
    }
