"""Exports well-known models to ONNX files, with random weights and a symbolic batch.

python -m benchmarks.onnx_models FOLDER [MODEL ...] [--exporter dynamo]

The models are built from their `transformers` configurations, so nothing is downloaded. Each
input's first dimension is named `batch`, and its other sizes are fixed.
"""

import argparse
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_OPSET = 18
_EXAMPLE_BATCH = 2  # the dynamo exporter takes a size of 1 for a constant
_CALIBRATION_BATCH = 4
_TOKEN_IDS = (1000, 20000)  # ordinary words in BERT's vocabulary


class Recipe(NamedTuple):
    """How to build a model from `transformers`, and what it takes and gives."""

    model_class: str
    settings: Mapping[str, Any]  # where its configuration differs from the class's default
    inputs: Mapping[str, tuple[int, ...]]  # the shapes, without the batch
    outputs: tuple[str, ...]


_IMAGE = {"pixel_values": (3, 224, 224)}
_TEXT = {"input_ids": (128,), "attention_mask": (128,), "token_type_ids": (128,)}
_IMAGENET = {"num_labels": 1000}
_SMALL = {"hidden_size": 384, "intermediate_size": 1536}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
_RESNET_BACKBONE = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}

RECIPES = {
    "mobilenetv2": Recipe("MobileNetV2ForImageClassification", _IMAGENET, _IMAGE, ("logits",)),
    "efficientnet-b0": Recipe(
        "EfficientNetForImageClassification", _IMAGENET | _B0, _IMAGE, ("logits",)
    ),
    "resnet50": Recipe("ResNetForImageClassification", _IMAGENET, _IMAGE, ("logits",)),
    "minilm": Recipe("BertModel", _SMALL | {"num_hidden_layers": 6}, _TEXT, ("last_hidden_state",)),
    "dinov2-small": Recipe(
        "Dinov2Model",
        {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14},
        _IMAGE,
        ("last_hidden_state",),
    ),
    "wav2vec2": Recipe("Wav2Vec2ForCTC", {}, {"input_values": (32000,)}, ("logits",)),
    "detr": Recipe(
        "DetrForObjectDetection",
        _RESNET_BACKBONE | {"num_labels": 91},
        {"pixel_values": (3, 480, 640)},
        ("logits", "pred_boxes"),
    ),
    "bert-base": Recipe("BertModel", {}, _TEXT, ("last_hidden_state",)),
}


def export(name: str, folder: Path, exporter: str) -> Path:
    """Writes one model's file. The dynamo exporter puts the weights in a second file beside it."""
    import torch

    recipe = RECIPES[name]
    model = random_model(recipe)
    if exporter == "dynamo":
        filename = f"{name}.dynamo.onnx"
        batch = torch.export.Dim("batch")
        options = {"dynamic_shapes": (tuple({0: batch} for _ in recipe.inputs),), "verbose": False}
    else:
        filename = f"{name}.onnx"
        options = {"dynamic_axes": {key: {0: "batch"} for key in (*recipe.inputs, *recipe.outputs)}}
    # An interrupted export leaves no half-written file under the model's name.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        torch.onnx.export(
            model,
            example_inputs(recipe, _EXAMPLE_BATCH),
            Path(scratch, filename),
            input_names=list(recipe.inputs),
            output_names=list(recipe.outputs),
            opset_version=_OPSET,
            dynamo=exporter == "dynamo",
            **options,
        )
        for written in sorted(Path(scratch).iterdir(), reverse=True):
            written.replace(folder / written.name)
    return folder / filename


def random_model(recipe: Recipe) -> Any:
    """Builds a model with random weights, which are the same in every process."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        model = _build(recipe)
        _randomize_weights(model)
        _calibrate_batch_norms(model, example_inputs(recipe, _CALIBRATION_BATCH))
    return model


def _build(recipe: Recipe) -> Any:
    """Builds the model as a module that takes and gives plain tuples of tensors."""
    import torch
    import transformers

    model_class = getattr(transformers, recipe.model_class)

    class Whole(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model_class(model_class.config_class(**recipe.settings))

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            results = self.model(**dict(zip(recipe.inputs, inputs, strict=True)))
            return tuple(results[name] for name in recipe.outputs)

    whole = Whole().eval()
    # EfficientNet pools a whole image with a window far larger than it, which OpenVINO refuses.
    for name, module in list(whole.named_modules()):
        if isinstance(module, torch.nn.AvgPool2d) and name.endswith("pooler"):
            whole.set_submodule(name, torch.nn.AdaptiveAvgPool2d(1))
    return whole


def example_inputs(recipe: Recipe, batch: int) -> tuple[Any, ...]:
    """Draws a model's inputs, in its order."""
    import torch

    def draw(name: str, shape: tuple[int, ...]) -> Any:
        if name == "input_ids":
            return torch.randint(*_TOKEN_IDS, shape)
        if name not in _TEXT:
            return torch.randn(shape)
        flags = torch.ones(shape, dtype=torch.int64)
        flags[0, -1] = 0  # an exporter may drop a mask that hides nothing
        return flags

    return tuple(draw(name, (batch, *shape)) for name, shape in recipe.inputs.items())


def _randomize_weights(model: Any) -> None:
    """Draws weights that keep activations near 1, with no bias of 0 or scale of 1 to hide a mistake."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point() or "running_" in name:
            continue
        if tensor.ndim > 1:
            tensor.normal_(std=1 / math.sqrt(tensor[0].numel()))
        elif name.endswith("bias"):
            tensor.normal_(mean=0.1, std=0.1)
        else:
            tensor.uniform_(0.5, 1)


def _calibrate_batch_norms(model: Any, inputs: tuple[Any, ...]) -> None:
    """Gives each batch norm statistics near those of what it reads, as training would."""

    def record(norm: Any, arguments: tuple[Any, ...]) -> None:
        # Removing all of the mean would amplify rounding from layer to layer, as is usual in an
        # untrained network with batch norms. So the variance counts the mean in.
        activations = arguments[0]
        norm.running_mean.copy_(activations.mean(dim=(0, 2, 3)) / 4)
        squares = activations.square().mean(dim=(0, 2, 3))
        norm.running_var.copy_((squares + squares.mean()) / 2)

    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(record) for norm in norms]
    if hooks:
        model(*inputs)
    for hook in hooks:
        hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(RECIPES)}; else all")
    parser.add_argument("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    options = parser.parse_args()
    if unknown := set(options.models) - set(RECIPES):
        parser.error(f"no model is named {min(unknown)}; the models are {', '.join(RECIPES)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models or RECIPES:
        print(export(name, options.folder, options.exporter), flush=True)


if __name__ == "__main__":
    main()
