"""The matmul instructions, for bf16 and f16 with f32 accumulators. Importing this adds their decoders."""

from tests.machine_code.tensor_cores import warps
from tests.machine_code.tensor_cores.warpgroups import Warpgroups, watching_fragments

__all__ = ["Warpgroups", "warps", "watching_fragments"]
