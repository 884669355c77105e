"""PyTorch tensors, read directly: the protocols are slower and refuse tensors that need grad."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.abi.dtypes import dtype_named
from oxide.runtime.backend import Device, Queue
from oxide.runtime.interop.layout_guards import Matcher, comparing
from oxide.runtime.layout import Layout, Shape, layout_of
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView, ViewWrapper

_AS_OPERATOR = "wrap the call in a `torch.library.custom_op`"

REFUSALS = ("library.forward_ad._current_level >= 0", "library.count_dispatch_modes()")
"""`LayoutGuard.refusals`: a tensor's attributes reveal neither forward-mode AD nor tracing."""
HAS_GRADIENT = "{}.requires_grad or library.forward_ad._current_level >= 0"


class _TorchStorage(Storage):
    may_move = True

    def __init__(self, device: Device | None) -> None:
        super().__init__(device)
        self._torch: Any = sys.modules["torch"]
        self._torch_device = self._torch.device(str(device or "cpu"))
        self._increment_version = self._torch._C._increment_version
        self.forward_ad = self._torch.autograd.forward_ad
        self.count_dispatch_modes = self._torch._C._len_torch_dispatch_stack

    def factory(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Any:
        make = self._torch.zeros if zeroed else self._torch.empty
        return partial(make, shape, dtype=_torch_dtype(dtype), device=self._torch_device)

    def retain(self, owner: Any) -> Any:
        # Assigning to `data`, as `Module.to` does, gives a tensor other memory.
        return owner.detach() if isinstance(owner, self._torch.Tensor) else owner

    def address_reader(self, owner: Any) -> Callable[[], int]:
        return _tensor_of(owner).untyped_storage().data_ptr  # type: ignore[no-any-return]

    def is_still_allocated(self, owner: Any, address: int, layout: Layout) -> bool:
        tensor = _tensor_of(owner)
        if not layout.size or not isinstance(tensor, self._torch.Tensor):
            return True
        storage = tensor.untyped_storage()
        offset: int = address - storage.data_ptr()
        return offset + layout.low >= 0 and bool(offset + layout.high <= storage.nbytes())

    def version_reader(self, owner: Any) -> Callable[[], int] | None:
        tensor = _tensor_of(owner)
        is_counted = isinstance(tensor, self._torch.Tensor) and not tensor.is_inference()
        return partial(getattr, tensor, "_version") if is_counted else None

    def requires_grad(self, owner: Any) -> bool:
        if getattr(owner, "requires_grad", False) and self._torch.is_grad_enabled():
            return True
        return self.forward_ad._current_level >= 0 and self._has_tangent(owner)

    def mark_written(self, owner: Any) -> None:
        # Autograd compares versions to notice that a tensor which it saved has been overwritten.
        owner = _tensor_of(owner)
        if self.forward_ad._current_level >= 0 and self._has_tangent(owner):
            raise RuntimeError(
                "cannot write a tensor that has a forward-mode tangent, which would keep its old "
                "values; write to a new tensor"
            )
        if owner.requires_grad and self._torch.is_grad_enabled():
            whole = owner if owner._base is None else owner._base
            if not whole.is_leaf:
                _overwritten().apply(whole)
        self._increment_version((owner,))

    def write_marker(self, owners: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
        if all(isinstance(x, self._torch.Tensor) and not x.requires_grad for x in owners):
            return self._increment_version  # type: ignore[no-any-return]
        return self._mark_each

    def _mark_each(self, owners: Sequence[Any]) -> None:
        is_tracked = self._torch.is_grad_enabled() or self.forward_ad._current_level >= 0
        if not is_tracked and all(isinstance(x, self._torch.Tensor) for x in owners):
            self._increment_version(owners)
            return
        for owner in owners:
            self.mark_written(owner)

    def _has_tangent(self, owner: Any) -> bool:
        is_tensor = isinstance(owner, self._torch.Tensor)
        return is_tensor and self.forward_ad.unpack_dual(owner).tangent is not None


def _tensor_of(owner: Any) -> Any:
    """Unwrap a view's owner, which may be another view or a `DeviceArray` of the tensor."""
    while type(owner) is ArrayView or isinstance(owner, ViewWrapper):
        owner = owner._view if isinstance(owner, ViewWrapper) else owner.owner
    return owner


@cache
def _overwritten() -> Any:
    """Return an in-place autograd function whose backward raises.

    It keeps gradients from silently flowing through the old history of an overwritten tensor.
    """

    class OverwrittenByOxide(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any) -> Any:
            context.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(context: Any, gradient: Any) -> NoReturn:
            raise RuntimeError(
                "a tensor on the way to this gradient has been modified by an inplace operation "
                "of Oxide, which records no gradient; launch inside a `torch.autograd.Function`, "
                "or under `torch.no_grad()` to keep the tensor's earlier history"
            )

    return OverwrittenByOxide


class _TorchCudaStorage(_TorchStorage):
    has_current_stream = True

    def __init__(self, ordinal: int) -> None:
        device = discovery.gpu(ordinal)
        super().__init__(device)
        self._ordinal = ordinal
        self._queue_for = device._backend.queue_for
        # `torch.cuda.current_stream` builds a Stream object, which takes longer than the launch.
        handle_on = getattr(
            self._torch._C,
            "_cuda_getCurrentRawStream",
            lambda index: self._torch.cuda.current_stream(index).cuda_stream,
        )
        self.current_handle = partial(handle_on, ordinal)
        self._streams: dict[int, Any] = {}
        device._backend.libraries += (self.library_queue,)

    def library_queue(self) -> Queue:
        return self._queue_for(self.current_handle())

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        # The allocator reuses memory on the stream that allocated it, unless told of others.
        handle = self.current_handle()
        if not handle:
            return True
        if handle not in self._streams:
            self._streams[handle] = self._torch.cuda.current_stream(self._ordinal)
        stream = self._streams[handle]
        # An external stream, whose id is its handle, may be gone when the tensor is freed.
        if stream.stream_id == handle or not isinstance(owner, self._torch.Tensor):
            return False
        owner.record_stream(stream)
        return True


_cuda_storage = cache(_TorchCudaStorage)
_host_storage = cache(lambda: _TorchStorage(None))


def view_of(tensor: Any) -> ArrayView:
    """Describe a dense tensor on the CPU or on a CUDA device."""
    core = sys.modules["torch"]._C
    if core._is_tracing() or (
        core._len_torch_dispatch_stack()
        and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY) is not None
    ):
        raise TypeError(f"PyTorch is tracing, and would leave out Oxide's work; {_AS_OPERATOR}")
    try:
        address = tensor.data_ptr()
        layout, is_complex = _layout(tensor.dtype, tensor.shape, tensor.stride())
    except RuntimeError:
        refuse(tensor)
    if tensor.is_neg() or (is_complex and tensor.is_conj()):
        raise TypeError(
            "the tensor's memory does not hold its values, because a negation or conjugation "
            "is pending; pass tensor.resolve_conj().resolve_neg()"
        )
    if address or not layout.size:
        if tensor.is_cuda:
            return ArrayView(address, layout, _cuda_storage(tensor.get_device()), tensor)
        if tensor.is_cpu:
            return ArrayView(address, layout, _host_storage(), tensor)
    refuse(tensor)


def view_of_intercepting(tensor: Any) -> ArrayView:
    """Describe a tensor with its own `__torch_function__`, if that leaves its indexing alone.

    Most such subclasses only carry metadata. The answer may depend on the instance, so each is
    asked for its shape and for its first and last elements.
    """
    torch: Any = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        described = view_of(tensor)
        expected = _corners(tensor)
    try:
        is_plain = _corners(tensor) == expected
    except Exception:
        is_plain = False
    if not is_plain:
        raise TypeError(
            f"{type(tensor).__name__} has its own indexing in `__torch_function__`, which a kernel "
            "would ignore; for the plain array, pass x.as_subclass(torch.Tensor)"
        )
    return described


def _corners(tensor: Any) -> object:
    """The layout of a tensor, and the addresses that indexing gives for its two ends."""
    shape = tuple(tensor.shape)
    ends = () if 0 in shape else ((0,) * len(shape), tuple(length - 1 for length in shape))
    return shape, tensor.stride(), tensor.dtype, [tensor[at].data_ptr() for at in ends]


def has_own_functions(kind: Any) -> bool:
    """Whether a subclass intercepts PyTorch's functions and methods, indexing among them."""
    torch = sys.modules["torch"]
    own = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return own not in (
        torch.Tensor.__torch_function__.__func__,
        torch._C._disabled_torch_function_impl,
    )


def has_own_dispatch(kind: Any) -> bool:
    """Whether a subclass redefines PyTorch's operators, so its memory need not be its values."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def refuse(tensor: Any) -> NoReturn:
    """Raise `TypeError` with the reason that a tensor has no memory for a kernel to use."""
    raise TypeError(_why_unusable(tensor)) from None


def _why_unusable(tensor: Any) -> str:
    torch = sys.modules["torch"]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return (
            "a tensor inside `torch.vmap` or another transform of `torch.func` has no memory of "
            f"its own; pass the whole tensor outside the transform, or {_AS_OPERATOR}"
        )
    if tensor.is_nested:
        return "a nested tensor has no one shape; pass its parts, or a padded tensor"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout} has no strided memory; pass tensor.to_dense()"
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return f"a FakeTensor, with which PyTorch traces, has no memory; {_AS_OPERATOR}"
    if has_own_dispatch(kind := type(tensor)):
        return (
            f"{kind.__name__} has its own `__torch_dispatch__`, which a kernel would ignore; "
            "pass the plain tensor that it holds"
        )
    return f"this {kind.__name__} on {tensor.device} has no CPU or CUDA memory"


def matcher(tensors: Sequence[Any]) -> Matcher:
    """Implement `LayoutGuard.matcher`."""
    # Dynamo's `TensorGuards` is four times as fast as attributes, but fails on a repeated tensor.
    if _has_guards() and len({*map(id, tensors)}) == len(tensors):
        return _guards(tensors)
    return comparing(_facts)(tensors)


def _facts(tensor: Any) -> object:
    try:
        pending = tensor.is_neg(), tensor.is_conj(), tensor.requires_grad
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.layout, tensor.device, pending
    except RuntimeError:
        return None


def _guards(tensors: Sequence[Any]) -> Matcher:
    sizes, strides = [[*t.shape] for t in tensors], [[*t.stride()] for t in tensors]
    kind = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    check: Matcher = kind(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


@cache
def _has_guards() -> bool:
    """Test that `TensorGuards`, which is private to PyTorch, still tells layouts apart."""
    torch: Any = sys.modules["torch"]
    try:
        x = torch.empty(2, 2, dtype=torch.complex64, device="cpu")
        same = _guards([x])
        others: Any = x.T, x[:1], x.conj(), x._neg_view(), x.view(torch.int64), x.to("meta")
        others += (x.clone().requires_grad_(),)
        return bool(same(x.clone())) and not any(map(same, others))
    except Exception:
        return False


@lru_cache(maxsize=4096)
def _layout(torch_dtype: Any, shape: Shape, steps: Shape) -> tuple[Layout, bool]:
    dtype = dtype_named(str(torch_dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"a tensor of {torch_dtype} cannot be used in a kernel")
    strides = tuple(step * dtype.itemsize for step in steps)
    return layout_of(dtype, tuple(shape), strides), dtype.kind == "c"


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype_named(dtype.name) is None:
        raise TypeError(f"PyTorch has no dtype for {dtype}")
    return getattr(sys.modules["torch"], dtype.name)
