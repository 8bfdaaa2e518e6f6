"""Makes a profile of a merged program fit for XLA's profile-guided scheduler.

The scheduler runs before the pass, and looks up the kernels that ours replace, which no profile of ours has timed.
So each of our instructions has theirs in its name, and its time is shared out among them.
"""

import collections
import contextlib
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

from google.protobuf import message, text_format

from fusednorm.kernels.hlo import messages

_OURS, _SEPARATOR = "fusednorm_", "--"
_SUFFIXES = (".pb", ".pbtxt")  # Those that XLA reads.


def name_for(own: str, replaced: Iterable[str]) -> str:
    """The name of an instruction of ours that stands for those of XLA's."""
    return _SEPARATOR.join([own, *replaced])


def completed(profile: bytes) -> bytes:
    """With a cost for each replaced kernel, in the same encoding. One that can't be read is left for XLA to refuse."""
    if _OURS.encode() not in profile:
        return profile
    try:
        given, is_text = messages.Profile.FromString(profile), False
    except message.DecodeError:
        try:
            given, is_text = text_format.Parse(profile.decode(), messages.Profile(), allow_unknown_field=True), True
        except (text_format.ParseError, UnicodeDecodeError):
            return profile
    shares: dict[str, float] = collections.defaultdict(float)
    for cost in given.costs:
        fingerprint, colons, name = cost.name.rpartition("::")
        own, *replaced = name.split(_SEPARATOR)
        for each in replaced if own.startswith(_OURS) else ():
            shares[fingerprint + colons + each] += cost.cost_us / len(replaced)
    timed = {cost.name for cost in given.costs}
    added = messages.Profile(costs=[{"name": name, "cost_us": us} for name, us in shares.items() if name not in timed])
    return profile + (f"\n{text_format.MessageToString(added)}".encode() if is_text else added.SerializeToString())


def _read(files: Iterable[pathlib.Path]) -> dict[str, bytes]:
    """Those that are profiles, by name. XLA itself reports a path that can't be read."""
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            if file.suffix in _SUFFIXES:
                found[file.name] = file.read_bytes()
    return found


@contextlib.contextmanager
def completing(profile: bytes, path: str) -> Iterator[tuple[bytes, str]]:
    """The profile and the path to compile with. XLA reads the path only if there is no profile."""
    if profile or not path:
        yield completed(profile), path
        return
    place = pathlib.Path(path)
    given = _read(place.glob("*") if place.is_dir() else [place])
    new = {name: completed(each) for name, each in given.items()}
    if new == given:
        yield profile, path
    elif not place.is_dir():
        yield new[place.name], ""
    else:  # XLA picks a file by a fingerprint that it has yet to work out.
        with tempfile.TemporaryDirectory() as folder:
            for name, each in new.items():
                pathlib.Path(folder, name).write_bytes(each)
            yield profile, folder
