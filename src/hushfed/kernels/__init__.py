"""The compiled kernels for x86-64. They are optional: without them, torch does their work."""

import ctypes
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from hushfed.kernels.sharing import share

# Below this many lines, copying the right-hand matrix out costs more than the kernel wins.
MANY_LINES = 64
STRIP = 320  # The columns of a product that a thread takes at a time. They fit its cache.
SHARED_PRODUCTS = 1 << 26  # About half a millisecond.


class Matrix(ctypes.Structure):
    _fields_ = (("at", ctypes.c_void_p), ("down", ctypes.c_int64), ("across", ctypes.c_int64))


@cache
def _load(name: str) -> ctypes.CDLL | None:
    found = find_spec(f"{__name__}.{name}")
    return ctypes.CDLL(found.origin) if found else None


def library() -> ctypes.CDLL | None:
    """The one for this processor, if it was built. A call into it lets go of Python's lock."""
    return _load(torch.backends.cpu.get_cpu_capability().lower())


@cache
def operator_library() -> ctypes.CDLL | None:
    """Likewise, the one that operators.py calls."""
    return _load(f"operators_{torch.backends.cpu.get_cpu_capability().lower()}")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, of two matrices. On AMD's processors torch's uses no 512-bit vectors."""
    plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    if not (plain and len(left) >= MANY_LINES and left.shape[1] == len(right) > 0 and library()):
        return left @ right
    result = left.new_empty(len(left), right.shape[1])
    sizes, next_strip = map(ctypes.c_int64, (*result.shape, len(right), STRIP)), ctypes.c_int64()
    arguments = _start(result), _matrix(left), _matrix(right), *sizes, ctypes.byref(next_strip)
    worth_sharing = result.numel() * len(right) >= SHARED_PRODUCTS
    strips = -(-result.shape[1] // STRIP) if worth_sharing else 1
    share(partial(call, "multiply", *arguments), strips, (result, left, right))
    return result


def gram_matrices(matrices: Tensor) -> Tensor:
    """Each matrix times its transpose, in float64."""
    if not (matrices.is_cpu and matrices.dtype == torch.float32 and library()):
        wide = matrices.double()
        return torch.bmm(wide, wide.mT)
    (count, lines, _), matrices = matrices.shape, matrices.contiguous()
    grams = matrices.new_empty(count, lines, lines, dtype=torch.float64)
    call("gram_matrices", _start(grams), _start(matrices), *map(ctypes.c_int64, matrices.shape))
    return grams


def _matrix(values: Tensor) -> object:
    return ctypes.byref(Matrix(values.data_ptr(), *values.stride()))


def _start(values: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(values.data_ptr())


def call(name: str, *arguments: object) -> None:
    if not getattr(library(), name)(*arguments):
        raise MemoryError
