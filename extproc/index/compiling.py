"""Compiles the loops of `kernels` with numba as they are imported, and keeps the machine code for the next start."""

import inspect
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import InTreeCacheLocator
from numpy.typing import DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])

# No loop allocates, so numba's reference counting is off. It would cost more than the work of most of them.
_OPTIONS: dict[str, Any] = {"boundscheck": True, "_nrt": False}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}


def array_of(dtype: DTypeLike, dimensions: int = 1, written: bool = False) -> Any:
    """The numba type of an array argument, for use in `Annotated`."""
    item = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(item, dimensions, "C" if written else "A", readonly=not written)


def kernel(function: Function) -> Function:
    """Compile a function for its annotated types, and for no others, so that no request ever waits for the compiler."""
    hints = get_type_hints(function, include_extras=True)
    arguments = [hints[name] for name in inspect.signature(function).parameters]
    signature = tuple(numba.int64 if hint is int else hint.__metadata__[0] for hint in arguments)
    try:
        return cast(Function, numba.njit([signature], cache=True, **_OPTIONS)(function))
    except (RuntimeError, OSError):
        # There is no folder in which the code could be kept.
        return cast(Function, numba.njit([signature], **_OPTIONS)(function))


def helper(function: Function) -> Function:
    """Mark a function that only kernels call. It is compiled as a part of them."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(function))


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        pointer = ir.IntType(8).as_pointer()
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # The three numbers ask for a read of data into every level of the cache.
        builder.call(instruction, [builder.bitcast(address, pointer), number(0), number(3), number(1)])
        return context.get_dummy_value()

    return numba.void(array, index), generate


# In a kernel, this asks the CPU to start loading one item of an array. It cannot fault, whatever the index.
prefetch: Callable[[Any, int], None] = cast(Any, numba.extending).intrinsic(_prefetch)


class ReadOnlyCache(InTreeCacheLocator):
    """Finds code that was compiled when the image was built. By itself, numba ignores a folder that it cannot write to.

    The Dockerfile names this class in NUMBA_CACHE_LOCATOR_CLASSES.
    """

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> Self:
        return cls(py_func, py_file)
