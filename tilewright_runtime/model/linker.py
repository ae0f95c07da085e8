"""What each kind of hardware supplies so that compiled kernels can be joined into a whole model."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.model import Model
from tilewright_runtime.model.manifest import Manifest, Processor

_BinaryT = TypeVar("_BinaryT", contravariant=True)
_CodeT = TypeVar("_CodeT")


class Linker(Protocol[_BinaryT, _CodeT]):
    """A linker loads kernels for one target on this machine, and makes a `Model` of them.

    The weights are put together in the host's memory, so all of its arrays are NumPy's, and
    contiguous. An index that is out of range is left for the model's runs to report. A linker can be
    pickled, so that another process may pack weights for the same kernels without the compiler.
    """

    processor: Processor
    alignment_bytes: int  # of every buffer in the weights and in the arena
    most_at_once: int  # layers that its models run side by side, if none needs another's results

    def available_bytes(self) -> int:
        """Gives how much memory is left for a model's weights and arena."""

    def load(self, binary: _BinaryT) -> _CodeT:
        """Makes a binary ready to be called."""

    def pack(
        self, code: _CodeT, inputs: Sequence[Array | None], outputs: int, packed: Array
    ) -> None:
        """Fills the packed data of a kernel with so many `outputs` and dims. A skipped input is None."""

    def compute(
        self, code: _CodeT, inputs: Sequence[Array], outputs: Sequence[Array], packed: Array
    ) -> None:
        """Runs a kernel once, and fills its outputs."""

    def model(self, manifest: Manifest, kernels: Sequence[_CodeT], weights: Array) -> Model:
        """Gives the model that runs a manifest's steps."""
