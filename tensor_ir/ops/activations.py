"""The activation that a layer ends in."""

from tensor_ir.fields import choice

_ACTIVATIONS = {
    "none": "{z}",
    "relu": "relu({z})",
    "gelu": "0.5 * {z} * (1 + erf({z} / sqrt(2)))",
    "silu": "{z} * sigmoid({z})",
}


def activated(binder: str, axes: str, value: str, activation: object) -> list[str]:
    """The lines of `Y[binder] = activation(value)`."""
    template = _ACTIVATIONS[
        choice("activation", "none" if activation is None else activation, _ACTIVATIONS)
    ]
    if template.count("{z}") > 1:
        return [f"Z[{binder}] = {value}", f"Y[{axes}] = {template.format(z=f'Z[{axes}]')}"]
    return [f"Y[{binder}] = {template.format(z=value)}"]
