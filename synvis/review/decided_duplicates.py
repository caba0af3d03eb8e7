"""Applies the `duplicate` and `distinct` decisions to the duplicate groups.

An entry is an index into the columns of `DuplicateImages`. A component is a set of entries that
identical bytes or `duplicate` decisions join, and that no group boundary may cross.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from synvis.results.stored import DuplicateImages
from synvis.review.decisions import Decision

_NO_IMAGE = -1  # the `other` image of a line that names only one


class DecidedDuplicates(NamedTuple):
    groups: DuplicateImages
    confirmed_images: list[int]  # those that a decision confirms as copies of their original


class _Answers(NamedTuple):
    """Parallel arrays in file order. `first` and `second` are images, entries or files."""

    first: np.ndarray
    second: np.ndarray
    is_duplicate: np.ndarray

    def filter_rows(self, mask: np.ndarray) -> _Answers:
        return _Answers(*(column[mask] for column in self))

    def map_indices(self, values: np.ndarray) -> _Answers:
        return _Answers(values[self.first], values[self.second], self.is_duplicate)


def _resolve_lines(
    lines: Sequence[Decision], images_by_name: Mapping[str, Sequence[int]]
) -> _Answers:
    """Return the images that `lines` name, without the lines that name an unknown image."""
    rows = (
        (image, other_image, line.action == "duplicate")
        for line in lines
        for image in images_by_name.get(line.uri, ())
        for other_image in (images_by_name.get(line.other, ()) if line.other else (_NO_IMAGE,))
    )
    columns = np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 3).T
    return _Answers(columns[0], columns[1], columns[2].astype(bool))


def _mask_removed_images(answers: _Answers, image_count: int) -> np.ndarray:
    """Return which images have a `distinct` line without `other`, and no later `duplicate` line."""
    positions = np.arange(1, len(answers.first) + 1)
    last_removal, last_confirmation = np.zeros((2, image_count), int)
    is_removal = ~answers.is_duplicate & (answers.second == _NO_IMAGE)
    np.maximum.at(last_removal, answers.first, positions * is_removal)
    for images in (answers.first, answers.second):
        np.maximum.at(last_confirmation, images, positions * answers.is_duplicate)
    return np.asarray(last_removal > last_confirmation)


def _convert_to_entries(answers: _Answers, groups: DuplicateImages, image_count: int) -> _Answers:
    """Return the `answers` about two entries of one group. The original replaces _NO_IMAGE."""
    entry_by_image = np.full(image_count, -1)
    entry_by_image[groups.image] = np.arange(len(groups.image))
    answers = answers.filter_rows(entry_by_image[answers.first] >= 0)
    first, second, is_duplicate = answers.map_indices(entry_by_image)
    is_about_original = is_duplicate & (answers.second == _NO_IMAGE)
    second = np.where(is_about_original, groups.group.searchsorted(groups.group[first]), second)
    is_in_group = (second >= 0) & (groups.group[first] == groups.group[second])
    return _Answers(first, second, is_duplicate).filter_rows(is_in_group)


def _find_first_entries(labels: np.ndarray) -> np.ndarray:
    """Return, for each of `labels`, the index of its first occurrence."""
    _, first_entries, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.asarray(first_entries[inverse])


def _identify_contents(groups: DuplicateImages) -> np.ndarray:
    """Return `groups.content`. Without that column, only the original's exact copies are known."""
    if (groups.content >= 0).all():
        return groups.content
    return np.where(groups.exact, groups.original, groups.image)


def _find_components(answers: _Answers, entry_count: int) -> np.ndarray:
    """Return the first entry of each entry's component under the `duplicate` rows of `answers`."""
    from scipy.sparse import coo_array, csgraph

    first, second, weights = answers.filter_rows(answers.is_duplicate)
    graph = coo_array((weights, (first, second)), (entry_count, entry_count))
    return _find_first_entries(csgraph.connected_components(graph, directed=False)[1])


def _remove_overruled_answers(answers: _Answers, components: np.ndarray) -> _Answers:
    """Return `answers` without the `duplicate` rows that contradict later rows."""
    first, second, is_duplicate = answers.map_indices(components)
    is_contradicted = np.isin(first, first[~is_duplicate & (first == second)])
    is_valid = np.ones(len(first), bool)
    members: dict[int, set[int]] = {}
    rejected: dict[int, set[int]] = defaultdict(set)
    for row in np.flatnonzero(is_contradicted & (first == second))[::-1]:
        a, b = int(answers.first[row]), int(answers.second[row])
        members_a, members_b = members.setdefault(a, {a}), members.setdefault(b, {b})
        if not is_duplicate[row]:
            if members_a is not members_b:
                rejected[a].add(b)
                rejected[b].add(a)
        elif any(rejected[entry] & members_b for entry in members_a):
            is_valid[row] = False
        else:
            members_a |= members_b
            members |= dict.fromkeys(members_b, members_a)
    return answers.filter_rows(is_valid)


def _assign_subgroups(answers: _Answers, components: np.ndarray) -> np.ndarray:
    """Return each entry's subgroup: the first with no earlier component that is `distinct`."""
    first, second, _ = answers.filter_rows(~answers.is_duplicate).map_indices(components)
    pairs = np.sort([first, second], axis=0)[:, first != second]
    subgroups = [0] * len(components)
    occupied: set[int] = set()
    previous = -1
    for earlier, later in zip(*pairs[:, pairs[1].argsort()].tolist(), strict=True):
        if later != previous:
            occupied, previous = set(), later
        occupied.add(subgroups[earlier])
        while subgroups[later] in occupied:
            subgroups[later] += 1
    return np.asarray(np.array(subgroups)[components])


def apply_duplicate_decisions(
    groups: DuplicateImages, lines: Sequence[Decision], images_by_name: Mapping[str, Sequence[int]]
) -> DecidedDuplicates:
    """Return `groups` after `lines`. `images_by_name` resolves their `uri` and `other` values.

    The images that are `distinct` from a group's original form a new group, whose original is the
    first of them. Of contradictory lines, the later ones apply.
    """
    if not lines or not len(groups.image):
        return DecidedDuplicates(groups, [])
    answers = _resolve_lines(lines, images_by_name)
    # One more than needed, so that _NO_IMAGE indexes no image.
    image_count = int(np.concatenate([groups.image, answers.first, answers.second]).max()) + 2
    is_present = ~_mask_removed_images(answers, image_count)[groups.image]
    files = _find_first_entries(_identify_contents(groups)[is_present])
    if not len((groups := groups.filter_rows(is_present)).image):
        return DecidedDuplicates(groups, [])
    answers = _convert_to_entries(answers, groups, image_count)
    is_confirmed = np.zeros(len(files), bool)
    is_confirmed[np.concatenate(answers.filter_rows(answers.is_duplicate)[:2])] = True

    answers = answers.map_indices(files)
    components = _find_components(answers, len(files))
    if len((valid := _remove_overruled_answers(answers, components)).first) < len(answers.first):
        components = _find_components(valid, len(files))
    components = components[files]
    keys = groups.group.astype(np.int64) << 32 | _assign_subgroups(answers, components)
    originals, order = _find_first_entries(keys), np.argsort(keys, kind="stable")
    is_confirmed &= components == components[originals]
    group, is_exact = np.unique(keys, return_inverse=True)[1], files == files[originals]
    return DecidedDuplicates(
        DuplicateImages(groups.image[order], group[order], is_exact[order], groups.content[order]),
        groups.image[is_confirmed].tolist(),
    )
