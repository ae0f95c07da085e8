"""What a kernel on any hardware says when an index that it took from data was out of range."""

from tensor_ir.gathers import gathers_in
from tensor_ir.workload import Workload


def fault_message(workload: Workload) -> str:
    """Names the tables that a workload indexes by data, and the rule for such an index."""
    tables = {gather.table.tensor: None for gather in gathers_in(workload.program)}
    names = " or ".join(map(workload.labels.tensor, tables))
    return (
        f"an index into {names} is out of range; in a dimension of n elements, "
        f"it must be from -n to n - 1"
    )
