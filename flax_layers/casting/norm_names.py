"""Tells a norm's parameters from the others by their names. Never by rank, which `scan` changes."""

import re
from collections.abc import Sequence

Path = tuple[str, ...]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NORM_WORD = re.compile(r".*norms?|.*normali[sz]ation|lns?|lnf|bn|gn|rms")
# Layers that are only named after the norm that they serve or hold, such as `adaLN_modulation` and `PreNormBlock`.
_OTHER_LAYERS = {"block", "dense", "linear", "modulation", "proj", "projection"}
_NORM_LEAVES = {"scale", "bias", "mean", "var"}
_MATRICES = ("kernel", "weight")


def _parts(path: Path) -> Path:
    """The path's names, with flat keys such as `h.0.ln_1.weight` split, and without Orbax's last `value`."""
    parts = tuple(part for key in path for part in re.split(r"[./]", key))
    return parts[:-1] if parts[-1:] == ("value",) else parts


def _names_a_norm(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    return any(map(_NORM_WORD.fullmatch, words)) and words[-1] not in _OTHER_LAYERS


def find_norms(paths: Sequence[Path]) -> list[bool]:
    """For each of the paths of one tree, whether it leads to a norm's parameter."""
    split = [_parts(path) for path in paths]
    nodes = {parts[:length] for parts in split for length in range(1, len(parts) + 1)}

    def is_norm(parts: Path) -> bool:
        # Only the leaf and its own layer count: a `PreNorm` wrapper also holds whole attention layers.
        if any(map(_names_a_norm, [part for part in parts if not part.isdigit()][-2:])):
            return True
        return bool(parts) and parts[-1] in _NORM_LEAVES and not any((*parts[:-1], m) in nodes for m in _MATRICES)

    return list(map(is_norm, split))
