"""Which of CUDA's errors say that memory ran out.

Library handles, loaded modules and FFT plans lie outside CuPy's pool, and each library has
its own error for them. They are known by name, as importing a library's class would load it.
"""

_ALLOCATION_FAILED = {
    "CUDARuntimeError": 2,  # cudaErrorMemoryAllocation
    "CUDADriverError": 2,  # CUDA_ERROR_OUT_OF_MEMORY
    "CUBLASError": 3,
    "CUSOLVERError": 2,
    "CuFFTError": 2,
    "CuSparseError": 2,
    "CURANDError": 102,
}
# NOT_INITIALIZED and INTERNAL_ERROR: how a library may also fail to start on a full card.
_START_FAILED = {
    "CUBLASError": (1, 14),
    "CUSOLVERError": (1, 7),
    "CuFFTError": (5,),
    "CuSparseError": (1, 7),
}


def is_failed_allocation(error: Exception) -> bool:
    name = type(error).__name__
    return name in _ALLOCATION_FAILED and _code(error) == _ALLOCATION_FAILED[name]


def is_failed_start(error: Exception) -> bool:
    return _code(error) in _START_FAILED.get(type(error).__name__, ())


def _code(error: Exception) -> object:
    return getattr(error, "status", getattr(error, "result", None))  # the second is cuFFT's
