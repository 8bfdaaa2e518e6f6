"""A few combinations of options that hold every pair of their values."""

import itertools
import random


def pairwise_cover(options, draws):
    rng = random.Random(0)
    choices = [{name: rng.choice(values) for name, values in options.items()} for _ in range(draws)]
    pool = [(choice, set(itertools.combinations(choice.items(), 2))) for choice in choices]
    left = set().union(*(pairs for _, pairs in pool))
    assert len(left) == sum(len(a) * len(b) for a, b in itertools.combinations(options.values(), 2))
    while left:
        choice, pairs = max(pool, key=lambda entry: len(entry[1] & left))
        left -= pairs
        yield choice
