"""Finds out that a tensor has not been written, without reading it.

PyTorch can put a storage into a copy-on-write state. With no second owner nothing is ever copied, but the state ends as
soon as anything asks for a pointer to write through: an operator on any alias, `.numpy()`, DLPack or `data_ptr()`. It
misses only a pointer from before it began. So a storage is watched only if PyTorch allocated it and nothing else
holds it, as an array or a DLPack capsule would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

address_of = torch._C._data_address  # of a tensor's storage. Unlike data_ptr(), it ends no watch.
is_copy_on_write = torch._C._is_cow_tensor
_FOREIGN = object()  # marks a storage whose memory is not PyTorch's own


def _is_only_owner(tensor: Any) -> bool:
    """The storage's other owner is its own Python object. A DLPack capsule may hold the tensor itself."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2 and tensor._use_count() == 1)


class Epoch:
    count = 0  # rises when a watch starts, or the device's copy of any weight changes


class Watch:
    def __init__(self, tensor: Any) -> None:
        self._storage, self._stride, self._offset = tensor.untyped_storage(), tensor.stride(), tensor.storage_offset()
        # A later watch starts the state again, which hides the writes before it. So it takes the mark from this one.
        self._storage._pumice_mark = self._mark = object()
        Epoch.count += 1

    def holds(self, tensor: Any) -> bool:
        """Whether the tensor surely has the values that it had."""
        return bool(
            tensor.untyped_storage() is self._storage
            and is_copy_on_write(tensor)
            and self._storage._pumice_mark is self._mark
            and tensor.stride() == self._stride
            and tensor.storage_offset() == self._offset
        )


def watch(tensor: Any) -> Watch | None:
    """None if the tensor cannot be watched now."""
    storage = tensor.untyped_storage()
    if getattr(storage, "_pumice_mark", None) is _FOREIGN or not _is_only_owner(tensor):
        return None
    try:
        # PyTorch 2.13 corrupts a copy-on-write storage that grows. Once NumPy has seen it, it refuses to grow.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        storage._pumice_mark = _FOREIGN
        return None
    return Watch(tensor)


def leave_files(tensors: Sequence[Any]) -> None:
    """Give memory of their own to the tensors that map a safetensors file, so that they can be watched.

    transformers loads every model so. Such a mapping is private, so nothing can tell but by the tensor's address.
    """
    foreign = [x for x in tensors if not (storage := x.untyped_storage()).resizable() and storage.nbytes() == x.nbytes]
    mappings = _safetensors_mappings() if foreign else []
    for x in foreign:
        if _is_only_owner(x) and any(address_of(x) in addresses for addresses in mappings):
            with torch.inference_mode(x.is_inference()):
                x.data = x.detach().clone()


def _safetensors_mappings() -> list[range]:
    """Only Linux lists them. The format starts with 8 bytes of length and then JSON, and its name may be a hash."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            addresses, access, *_, name = line.split(maxsplit=5)
            if access == "rw-p" and name.startswith("/") and ".so" not in Path(name).suffixes and Path(name).is_file():
                with contextlib.suppress(OSError), open(name, "rb") as file:
                    if file.read(10)[8:] == b'{"':
                        found.append(range(*(int(end, 16) for end in addresses.split("-"))))
    return found
