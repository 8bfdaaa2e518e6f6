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


def other_half(items):
    """Of each test that is parametrized twice or more, a half of the cases that leaves every value in the rest."""
    seen, places = collections.defaultdict(dict), {}
    for item in items:
        test, places[item] = item.nodeid.partition("[")[0], []
        for number, mark in enumerate(item.iter_markers("parametrize")):
            names = mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0]
            value, values = tuple(id(item.callspec.params[name.strip()]) for name in names), seen[test, number]
            places[item].append((values.setdefault(value, len(values)), values))
    for item, place in places.items():
        if sum(len(values) > 1 for _, values in place) > 1 and sum(index for index, _ in place) % 2:
            yield item


def two_thirds(items):
    """Of each test's cases, all but one in every three. Which one rotates, so that no value is always left out."""
    turns = collections.defaultdict(itertools.count)
    return [item for item in items if sum(divmod(next(turns[item.nodeid.partition("[")[0]]), 3)) % 3]


def side_by_side(*lists):
    """Tuples that hold each list's values at least once."""
    return list(itertools.islice(zip(*map(itertools.cycle, lists), strict=False), max(map(len, lists))))


def taking_turns(items, kind_of):
    """The first of each kind, then the second of each, and so on."""
    turns = collections.defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[kind_of(item)]))
