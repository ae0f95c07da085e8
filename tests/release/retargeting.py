"""Lets any CPU run a schedule that was stored for another."""

from dataclasses import replace

from tensor_ir.targets.host_cpu import host_target


def for_this_machine(plan):
    """The same nests and buffers, in instructions that this machine has.

    LLVM splits vectors that are wider than the machine's, so the values are those of the stored plan.
    """
    host = host_target()
    if plan.target.runs_on(host):
        return plan
    return replace(plan, target=host.with_threads(plan.target.threads))
