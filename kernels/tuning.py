"""Plans that `fusednorm-bench tune` measured on this GPU model, which replace the built-in ones."""

from collections.abc import Mapping

from fusednorm.kernels.device import Gpu
from fusednorm.kernels.spec import Call


def tuned_backend(call: Call) -> str | None:
    """The back end that measured fastest for calls like this one."""
    return None


def tuned_plan(backend: str, call: Call) -> Mapping[str, int] | None:
    """The fields of that back end's tile plan."""
    return None


def fingerprint(gpu: Gpu) -> str:
    """Changes whenever the plans in force for this GPU do. It goes into compilation cache keys."""
    return ""
