"""Memory that can be freed while its addresses, and so the CUDA graphs on them, stay valid."""

import contextlib
import mmap
import weakref
from typing import Any

import torch

from deepspeed_rl.kernels.selection import active_paths

ALIGNMENT = 256  # bytes, for tensors that share an arena
GPU_SHARE = 0.8  # of free memory, for the KV cache; the rest is for prefill and the graphs
CPU_SHARE = 0.25
CPU_LIMIT = 4 << 30


def _check_status(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(
            "No GPU memory is left for decoding. Set the rollout's kv_cache_tokens lower."
        )
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"CUDA driver: {status.name}")
    return values[0] if values else None


class _CudaPages:
    """A range of device addresses, which is mapped to memory from its start."""

    def __init__(self, size: int, device: torch.device) -> None:
        from cuda.bindings import driver as cu  # installed with torch's CUDA builds

        self.cu = cu
        self.device = device
        torch.cuda.synchronize(device)  # makes sure that a context exists
        self.properties = cu.CUmemAllocationProp()
        self.access = cu.CUmemAccessDesc()
        self.properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self.access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self.properties.location, self.access.location:
            location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page = _check_status(cu.cuMemGetAllocationGranularity(self.properties, smallest))
        size += -size % self.page
        self.address = int(_check_status(cu.cuMemAddressReserve(size, 0, 0, 0)))
        self.mappings: list[tuple[int, int]] = []  # address and size
        finalizer = weakref.finalize(
            self, self._free, cu, device, self.mappings, self.address, size
        )
        finalizer.atexit = False
        self.map(1)  # torch asks the driver which device an address belongs to
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }

    def map(self, size: int) -> None:
        start = sum(self.mappings[-1]) if self.mappings else self.address
        missing = self.address + size + -size % self.page - start
        if missing <= 0:
            return
        created = self.cu.cuMemCreate(missing, self.properties, 0)
        if created[0].name == "CUDA_ERROR_OUT_OF_MEMORY":  # only then is torch's cache worth losing
            torch.cuda.empty_cache()
            created = self.cu.cuMemCreate(missing, self.properties, 0)
        handle = _check_status(created)
        _check_status(self.cu.cuMemMap(start, missing, 0, handle, 0))
        self.mappings.append((start, missing))
        _check_status(self.cu.cuMemSetAccess(start, missing, [self.access], 1))
        _check_status(self.cu.cuMemRelease(handle))  # the mapping keeps it alive

    def unmap(self) -> None:
        """The device must have finished with the memory."""
        self._unmap(self.cu, self.mappings)

    @staticmethod
    def _unmap(cu: Any, mappings: list[tuple[int, int]]) -> None:
        while mappings:
            _check_status(cu.cuMemUnmap(*mappings.pop()))

    @staticmethod
    def _free(
        cu: Any, device: torch.device, mappings: list[tuple[int, int]], address: int, size: int
    ) -> None:
        with contextlib.suppress(RuntimeError):  # the context may have died first
            torch.cuda.synchronize(device)
            _CudaPages._unmap(cu, mappings)
            _check_status(cu.cuMemAddressFree(address, size))


class _HostPages:
    """The operating system maps a page when it is first touched."""

    def __init__(self, size: int) -> None:
        self.buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def map(self, size: int) -> None:
        pass

    def unmap(self) -> None:
        self.buffer.madvise(mmap.MADV_DONTNEED)


class _AllocatedPages:
    """The fallback where the driver cannot map memory. It stays allocated while it exists."""

    def map(self, size: int) -> None:
        pass

    def unmap(self) -> None:
        pass


def is_allocated_whole(device: torch.device) -> bool:
    """True if an arena on this device holds all its memory for as long as it exists."""
    return device.type == "cuda" and not active_paths().arena


class Arena:
    """`bytes` spans all the addresses, of which only the first `mapped_bytes` may be touched."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._pages: _CudaPages | _AllocatedPages | _HostPages
        if is_allocated_whole(device):
            self._pages = _AllocatedPages()
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        elif device.type == "cuda":
            self._pages = _CudaPages(size, device)
            self.bytes = torch.as_tensor(self._pages, device=device)[:size]
        else:
            self._pages = _HostPages(size)
            self.bytes = torch.frombuffer(self._pages.buffer, dtype=torch.uint8)
        self.mapped_bytes = 0

    def map(self, size: int) -> None:
        """Makes the first `size` bytes usable. Bytes that were mapped keep their contents."""
        if size > self.mapped_bytes:
            self._pages.map(size)
            self.mapped_bytes = size

    def unmap(self, wait: bool = True) -> None:
        """Frees the memory. Without `wait`, the device must have finished with it already."""
        if wait and isinstance(self._pages, _CudaPages):
            torch.cuda.synchronize(self._pages.device)
        self._pages.unmap()
        self.mapped_bytes = 0
