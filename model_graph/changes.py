"""The changes to a model's groups that no rule can decide on, so that the tuner measures them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from model_graph.grouping import Group

Places: TypeAlias = tuple[int, ...]  # in a list of groups that is in running order


class Change(NamedTuple):
    """A change is some new groups, each by the places of the old ones that it stands for."""

    groups: Mapping[Places, Group]
    moved_bytes: int  # of the tensors whose traffic it could shorten

    @property
    def places(self) -> Places:
        return tuple(place for own in self.groups for place in own)


def apart(changes: Iterable[Change]) -> list[Change]:
    """Keeps each change that shares no group with an earlier one that is kept."""
    kept, taken = [], set[int]()
    for change in changes:
        if taken.isdisjoint(change.places):
            kept.append(change)
            taken.update(change.places)
    return kept


def with_changes(groups: Sequence[Group], changes: Iterable[Change]) -> dict[Places, Group]:
    """Makes changes that are `apart`. It gives the groups in running order, by the places that each had.

    A new group runs where the last of its old ones did.
    """
    new = {places: group for change in changes for places, group in change.groups.items()}
    replaced = {place for places in new for place in places}
    kept = {(place,): group for place, group in enumerate(groups) if place not in replaced}
    return dict(sorted((new | kept).items(), key=lambda item: item[0][-1]))
