"""The passes that lead from a reader's network to the groups that become kernels.

Every front end calls `simplified_groups`, so `RULES` holds for ONNX and PyTorch alike. The other work
on the graph has no rule here:

| work | is done by |
|---|---|
| folding constants | The reader, for its own operators. A kernel computes the rest once, when it is packed. |
| fusing residuals, activations, norms and attention | `grouping`, after the rules. |
| choosing layouts | `layouts`, after grouping, and `blocking` where tuning has found that faster. |
| merging products that share an input, and chains of layers | `joins`, where tuning has found that faster. |
"""

from model_graph.builder import Network
from model_graph.grouping import Group, group_nodes
from model_graph.passes.attention import fold_softmax_guard
from model_graph.passes.batch_norms import fold_batch_norm
from model_graph.passes.hoisting import hoist_above_views
from model_graph.passes.integer_products import multiply_by_reciprocal, multiply_integers
from model_graph.passes.pads import fold_pad
from model_graph.passes.sweep import Rule, Sweep
from model_graph.passes.views import compose_transposes, split_view, transpose_before_flattening

# Each rule is one pass over all nodes. Its docstring shows what it does.
RULES: tuple[Rule, ...] = (
    multiply_integers,
    multiply_by_reciprocal,
    fold_batch_norm,
    fold_pad,
    split_view,
    compose_transposes,
    transpose_before_flattening,
    fold_softmax_guard,
    hoist_above_views,
    # Hoisting brings views together that had arithmetic between them.
    split_view,
    compose_transposes,
)


def simplified_groups(network: Network, *further: Rule) -> list[Group]:
    """Rewrites a network in place, and gives its groups. Each value keeps its name and its meaning.

    The `further` rules come last.
    """
    for rule in (*RULES, *further):
        Sweep(network).apply(rule)
    return group_nodes(network)
