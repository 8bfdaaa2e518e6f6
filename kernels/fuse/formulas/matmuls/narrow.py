"""Which matmuls a kernel of ours may hold."""

from typing import NamedTuple

from fusednorm.kernels.hlo import products
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Step

MOST_MATRIX_BYTES = 512 * 1024  # Every tile of rows reads all of it from the cache.
ACTIVATIONS = ("RELU", "GELU", "SILU")
_CUBLAS = ("__cublas$gemm", "__cublas$lt$matmul")


class Matmul(NamedTuple):
    """alpha * (a @ b) + beta * c, and then what cuBLAS calls the epilogue. Its operands are a, b, c? and a bias?."""

    contracted: tuple[list[int], list[int]]
    alpha: float = 1
    beta: float = 0
    epilogue: tuple[str, ...] = ()


def of(node: Node) -> Matmul | None:
    """None unless it multiplies 16-bit floats with sums in f32, has no batch, and has a factor that is small enough."""
    if node.opcode == "dot" and not node.message.dot.batch:
        found = Matmul((list(node.message.dot.contracted), list(node.message.dot.right_contracted)))
    elif node.message.target in _CUBLAS:
        config = node.settings["gemm_backend_config"]
        axes, epilogue = config["dot_dimension_numbers"], tuple(config["epilogue"].split("_"))
        if axes["lhs_batch_dimensions"] or not {"DEFAULT", "BIAS", "AUX", *ACTIVATIONS}.issuperset(epilogue):
            return None
        left, right = (list(map(int, axes[f"{side}_contracting_dimensions"])) for side in ("lhs", "rhs"))
        found = Matmul((left, right), config["alpha_real"], config["beta"], epilogue)
    else:
        return None
    a, b = (each.type for each in node.operands[:2])
    is_16_bit = a.dtype == b.dtype and a.dtype.name in ("bfloat16", "float16") and products.sums_in_f32(node)
    is_plain = is_16_bit and node.types[0].dtype.name in (a.dtype.name, "float32")
    return found if is_plain and 0 < min(a.nbytes, b.nbytes) <= MOST_MATRIX_BYTES else None


def is_in(step: Step) -> bool:
    return step.node is not None and any(map(of, step.node.within))


def prepares_one(step: Step) -> bool:
    """Whether XLA made it to fill the array that a call of cuBLAS adds to in place, as a copy or a spread bias does."""
    if step.node is None or step.node.op_name or len(step.writes) != 1:
        return False
    (array,) = step.writes
    return any(each.over is array and each is not array and each.origin and is_in(each.origin) for each in array.memory)


def is_cublas_or_its_copy(step: Step) -> bool:
    node = step.instruction
    return prepares_one(step) if node.opcode == "copy" else node.opcode == "custom-call" and of(node) is not None
