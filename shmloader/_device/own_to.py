"""Moves an object through its own `to`, with tensors that we have copied ahead.

Only the object knows which of its tensors move, and what else changes with its device. So we call
its `pin_memory` and then its `to`, once each, as a program on stock does. A torch function mode
watches each call. The first mode notes the tensors that were to be pinned. The second answers the
`to` of each of them with its copy on the device. If either method may change a tensor that was
noted, the copies are given up, and the object pins and moves its tensors by itself.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shmloader._device.containers import Parts

# The calls that only describe a tensor. The first reads a property, such as its shape.
_DESCRIBING = {
    *("__get__", "__len__", "dim", "size", "numel", "stride", "element_size", "data_ptr"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_pinned"),
}


def parts_of_object(value: Any, device: torch.device) -> Parts:
    """For an object that has both `pin_memory` and `to`."""
    # Either method may work in place, and the object may be the dataset's own.
    clone, notes = copy.copy(value), _NotePinning()
    owner, tensors = None, notes.tensors
    # Some kinds of TensorDict, for example, can move but cannot be pinned.
    with contextlib.suppress(Exception), notes:
        pinned = clone.pin_memory()
        owner = clone if pinned is None else pinned
    if owner is None or notes.has_refused:
        owner, tensors = _pinned_copy(value) if notes.has_refused else copy.copy(value), []

    def join(moved: list[Any]) -> Any:
        return call_to(owner, device, dict(zip(map(id, tensors), moved, strict=True)))

    return Parts(tensors, join)


def _pinned_copy(value: Any) -> Any:
    with contextlib.suppress(Exception):
        pinned = (clone := copy.copy(value)).pin_memory()
        return clone if pinned is None else pinned
    return copy.copy(value)


def call_to(value: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
    """`value.to(device)`. `copies` has tensors on the device, by the ids of their originals."""
    options = {"non_blocking": True} if _takes_non_blocking(type(value).to) else {}
    with _UseCopies(device, copies):
        moved = value.to(device, **options)
    return value if moved is None else moved


def pinned_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For a tensor that was not copied ahead. From unpinned memory, `to` may wait for the step."""
    if tensor.is_cpu:
        with contextlib.suppress(RuntimeError):  # torch cannot pin every kind.
            if type(pinned := tensor.pin_memory()) is type(tensor):
                # torch keeps the source until the copy has run.
                return pinned.to(device, non_blocking=True)
    return tensor.to(device)


@functools.lru_cache(64)
def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind_partial(non_blocking=True)
    except (TypeError, ValueError):  # A native method has no signature.
        return method is torch.Tensor.to
    return True


class _NotePinning(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._memory: set[int] = set()
        self.has_refused = False  # The object may catch our error.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            self.tensors.append(args[0])
            self._memory.add(_memory_of(args[0]))
            return args[0]
        if not self._memory.isdisjoint(map(_memory_of, _writable(func, args, kwargs))):
            self.has_refused = True
            raise RuntimeError("what stands for a pinned copy is the original, and must not change")
        return func(*args, **kwargs)


class _UseCopies(TorchFunctionMode):
    def __init__(self, device: torch.device, copies: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._device, self._copies = device, copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to or func is torch.Tensor.cuda:
            target = args[1] if len(args) > 1 else kwargs.get("device")
            if isinstance(target, (str, torch.device)) and torch.device(target) == self._device:
                moved = self._copies.pop(id(args[0]), None)  # Each call must give a new tensor.
                if moved is None:
                    moved = pinned_to(args[0], self._device)
                return func(moved, *args[1:], **kwargs)  # It may also ask for another dtype.
        if _writable(func, args, kwargs):
            self._copies = {}  # They may now differ from their originals.
        return func(*args, **kwargs)


def _writable(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors on the CPU that this call could change."""
    given = () if getattr(func, "__name__", None) in _DESCRIBING else (*args, *kwargs.values())
    return [it for it in given if isinstance(it, torch.Tensor) and it.is_cpu]


def _memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of one storage."""
    with contextlib.suppress(RuntimeError):  # A sparse tensor has none.
        return tensor.untyped_storage().data_ptr()
    return id(tensor)
