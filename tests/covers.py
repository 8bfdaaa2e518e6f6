"""Ways to choose a few cases that stand for many."""

import collections
import itertools
import random

import pytest

SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions


def slow(*values, **options):
    """A case that `make test` leaves out."""
    return pytest.param(*values, marks=SLOW, **options)


def pairwise_cover(options, draws):
    """A few combinations of options that hold every pair of their values."""
    rng = random.Random(0)
    choices = [{name: rng.choice(values) for name, values in options.items()} for _ in range(draws)]
    pool = [(choice, set(itertools.combinations(choice.items(), 2))) for choice in choices]
    left = set().union(*(pairs for _, pairs in pool))
    assert len(left) == sum(len(a) * len(b) for a, b in itertools.combinations(options.values(), 2))
    while left:
        choice, pairs = max(pool, key=lambda entry: len(entry[1] & left))
        left -= pairs
        yield choice


def side_by_side(*lists):
    """Tuples that hold each list's values at least once."""
    return list(itertools.islice(zip(*map(itertools.cycle, lists), strict=False), max(map(len, lists))))


def taking_turns(items, kind_of):
    """The first of each kind, then the second of each, and so on."""
    turns = collections.defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[kind_of(item)]))
