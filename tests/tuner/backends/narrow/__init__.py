"""A third backend, for tests: this machine's processor with only its baseline instruction set.

It has its own kind of target and its own table of mutators, and borrows the rest from the CPU's.
"""

from dataclasses import astuple, replace

from search_space.cpu.mutators import make_moves
from search_space.cpu.rules import CpuRules
from tensor_ir.plan.planner import plan_graph
from tensor_ir.targets.cpu import Target
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import TargetKind
from tuner.backends.cpu import CpuBackend


class NarrowTarget(Target):
    kind = "narrow"


def host():
    cpu = host_target()
    return NarrowTarget(*astuple(replace(cpu, name="a narrow core", features=cpu.features[:1])))


class NarrowRules(CpuRules):
    searched_rewrites = ()
    mutators = {make_moves: 1}  # noqa: RUF012


class NarrowBackend(CpuBackend):
    kind = TargetKind(
        NarrowTarget,
        "narrow core",
        {"narrow:small": replace(host(), name="narrow:small")},
        host,
        plan_graph,
    )
    rules = NarrowRules

    def tuning_hardware(self):
        return host()
