"""Records a saved model in this checkout's format: `python -m tests.release.recording.saved_model`.

It has packed and unpacked weights, a parallel loop, an index that can be out of range and an output
that is copied, and from format 2 on a size that is a range. Its code needs only SSE2, which every
x86-64 processor has.
"""

import tempfile
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "saved_models"
TOKENS = 256
TEXT = """embed (int64[tokens] ids) => (float[tokens,40] y, int64[tokens] same) {
    rows = Gather(table, ids)
    scores = MatMul(rows, weight)
    y = Softmax(scores)
    same = Identity(ids)
}"""
TABLE = np.sin(np.arange(11 * 64)).reshape(11, 64).astype(np.float32)
WEIGHT = np.cos(np.arange(64 * 40) ** 2).reshape(64, 40).astype(np.float32)


def record():
    import onnx

    import tilewright as tw
    from tensor_ir.targets.cpu import PRESETS
    from tests.model_graph.onnx_models import model
    from tilewright_runtime.model.files import FORMAT_VERSION

    if (path := FOLDER / f"format_{FORMAT_VERSION}.tw").exists():
        raise SystemExit(f"{path} is recorded already")
    baseline = {"name": "any x86-64", "cpu": "x86-64", "features": ["sse2"], "threads": 2}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model(TEXT, table=TABLE, weight=WEIGHT), source := Path(folder, "embed.onnx"))
        target = PRESETS["cpu:avx2"].to_json() | baseline
        tw.compile_model(
            source, dims={"tokens": (1, TOKENS)}, target=target, db=Path(folder, "empty.db")
        ).save(path)


if __name__ == "__main__":
    record()
