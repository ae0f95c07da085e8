"""Proves that a plan may write an output into an input: no old element is read after its new one."""

from collections.abc import Mapping, Sequence

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.nest import Buffer, Nest


def check_in_place(graph: Graph, launches: Sequence[Nest], buffers: Mapping[str, Buffer]) -> None:
    """Raises ScheduleError unless each updated input is read only before, or as, it is overwritten."""
    for output, source in graph.updates:
        writing = next(
            number
            for number, launch in enumerate(launches)
            if any(nest.write.tensor == output for nest in launch.walk())
        )
        writer = launches[writing]
        if writer.write.tensor != output or writer.space.passes > 1:
            raise ScheduleError(
                f"{output}: it updates {source}, so it needs a nest at the root that writes each "
                f"element once"
            )
        own = buffers[output].address(writer.write.indices)
        for nest in (nest for launch in launches[writing:] for nest in launch.walk()):
            for read in (read for read in nest.reads if read.tensor == source):
                if nest is not writer or buffers[source].address(read.indices) != own:
                    raise ScheduleError(
                        f"{nest.name}: it would read {source} while or after {output} overwrites "
                        f"that; place it at the root"
                    )
