"""Lists the sets of images that could have their channels in blocks.

Images that meet in a layer and have as many channels form a *run*, such as those before and after a
depthwise convolution, or along a chain of residuals. A run changes its layout as one. The layers at
its ends read one layout and write another, so timing its layers also times the conversions.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from model_graph.changes import Change, Places
from model_graph.grouping import Group
from model_graph.image_layout import ImageLayout
from model_graph.nodes import Value, unaliased
from tilewright_runtime.tensors import DTYPE_BYTES


def possible_blockings(
    groups: Sequence[Group], images: Sequence[Collection[Value]], blocks: Sequence[int]
) -> list[Change]:
    """Gives a change for each run and each size of block that divides its channels into several.

    `images` has, for each group, those that it reads or computes and whose layout is ours to choose.
    """
    changes = []
    for (run, places), block in itertools.product(_runs(images), blocks):
        channels = run[0].shape[1]
        if channels > block and channels % block == 0:
            layouts = dict.fromkeys(run, ImageLayout(block))
            new: dict[Places, Group] = {
                (n,): replace(groups[n], layouts=groups[n].layouts | layouts) for n in places
            }
            stored = (image for n in places for image in groups[n].outputs if image in layouts)
            changes.append(Change(new, sum(x.size * DTYPE_BYTES[x.dtype] for x in stored)))
    return changes


def _runs(images: Sequence[Collection[Value]]) -> Iterator[tuple[list[Value], list[int]]]:
    """Yields the images of each run, and the places of the groups that have any of them."""
    users = defaultdict[Value, set[int]](set)
    for place, own in enumerate(images):
        for image in own:
            users[unaliased(image)].add(place)
    for first in list(users):
        run, places, waiting = list[Value](), set[int](), [first]
        while waiting:
            for place in users.pop(unaliased(waiting.pop()), set()) - places:
                alike = [image for image in images[place] if image.shape[1] == first.shape[1]]
                places.add(place)
                run += alike
                waiting += alike
        if run:
            yield run, sorted(places)
