"""A second device, "sim", that computes on the CPU, refuses what CUDA refuses, and counts waits and uploads.

Its tensors are CPU memory, relabelled through DLPack, since the package takes a subclass of Tensor for quantised.
Importing this changes the process for good: there is one PrivateUse1 slot, and it becomes torch's accelerator.
"""

import ctypes
import gc
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration as registration


class _Module(registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def mem_get_info(self, _):
        total = state.memory or 2**36
        return total - state.live, total

    def memory_reserved(self, _):
        return state.live

    memory_allocated = memory_reserved


registration._setup_privateuseone_for_python_backend("sim", _Module())
torch.autograd.set_multithreading_enabled(False)
DEVICE, aten = torch.device("sim", 0), torch.ops.aten
state = SimpleNamespace(counts=Counter(), live=0, memory=None, float64=True)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_WAITS = (
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "repeat_interleave",
)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to")


def _relabel(tensor, kind):
    capsule = torch._C._to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = kind, 0
    return torch._C._from_dlpack(capsule)


def _host(tensor):
    return _relabel(tensor, 1) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)


@cache
def _parameters(op):
    return op._schema.arguments


def _free(size):
    state.live -= size


def _device(tensor):
    if tensor.dtype == torch.float64 and not state.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    if state.memory and state.live + tensor.nbytes > state.memory:
        raise torch.OutOfMemoryError("sim out of memory")
    made = _relabel(tensor, 12)
    state.live += tensor.nbytes
    weakref.finalize(made.untyped_storage(), _free, tensor.nbytes)
    return made


def _note(kind):
    """Count a wait or an upload, under the innermost line of the package that led to it."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if "paattack_plugin/" in frame.f_code.co_filename)
    frame = next(frames, None)
    state.counts[kind, frame and f"{frame.f_code.co_filename.rpartition('paattack_plugin/')[2]}:{frame.f_lineno}"] += 1


def _kernel(op, name, *args, **kwargs):
    if name in _VIEWS:
        return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
    if name == "resize_":
        if args[0].shape != tuple(args[1]):
            args[0].data = _device(torch.empty(args[1], dtype=args[0].dtype))
        return args[0]
    if name == "copy_" and args[0].is_cpu != args[1].is_cpu:
        _note("wait" if args[0].is_cpu else "upload")
        (args[0] if args[0].is_cpu else _host(args[0])).copy_(args[1] if args[1].is_cpu else _host(args[1]))
        return args[0]
    originals = {}

    def down(value, is_index=False):
        if isinstance(value, (list, tuple)):
            return [down(each, is_index) for each in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if is_index and (value.is_cpu or value.dtype == torch.bool):
            _note("upload" if value.is_cpu else "wait")
        if value.is_cpu:
            if value.ndim and not is_index and not (name == "cat" and value.shape == (0,)):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu in {op}")
            return value
        alias = _host(value)
        originals[id(alias)] = value, alias
        return alias

    def up(value):
        if isinstance(value, (list, tuple)):
            return type(value)(map(up, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return _device(value)
        if (original := originals[id(value)][0]).shape != value.shape:  # an out= that was resized
            original.data = _device(value)
        return original

    if any(
        isinstance(a, (int, float)) and str(p.type) == "Tensor" for a, p in zip(args, _parameters(op), strict=False)
    ):
        op = op.overloadpacket  # a wrapped number arrives unwrapped
    try:
        args = [down(each, name in _INDEXING and place == 1) for place, each in enumerate(args)]
        result = op(*args, **{key: down(each) for key, each in kwargs.items()})
        if name in _WAITS and kwargs.get("output_size") is None:
            _note("wait")
        return up(result)
    finally:
        originals.clear()  # the closures form a cycle


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel, as on CUDA."""
    if (
        q.ndim != 4
        or dropout_p
        or getattr(attn_mask, "requires_grad", False)
        or q.shape[1] != k.shape[1]
        or q.shape[-1] != v.shape[-1]
    ):
        return aten.scaled_dot_product_attention.default.decompose(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -torch.inf)
    q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[
        0
    ]


def _autocast(op, low, *args, **kwargs):
    """The main entries of CUDA's lists."""
    dtype = torch.get_autocast_dtype("sim") if low else torch.float32

    def cast(v):
        return v.to(dtype) if isinstance(v, torch.Tensor) and v.is_floating_point() and not v.is_cpu else v

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*map(cast, args), **{k: cast(v) for k, v in kwargs.items()})


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


_library, _everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_has = torch._C._dispatch_has_kernel_for_dispatch_key
for _name in torch._C._dispatch_get_all_op_names():
    _short = _name.removeprefix("aten::")
    _whole = _short in ("copy_", "convolution", "convolution_backward")
    if _name.startswith("aten::") and (_whole or (_has(_name, "CPU") and not _has(_name, "CompositeImplicitAutograd"))):
        _library.impl(_short, partial(_kernel, _op(_short), _short.partition(".")[0]), "PrivateUse1")
_library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _low, _names in (
    (True, "linear matmul mm bmm addmm baddbmm conv2d conv3d scaled_dot_product_attention"),
    (False, "layer_norm softmax.int log_softmax.int pow.Tensor_Scalar rsqrt exp sum.dim_IntList"),
):
    for _name in _names.split():
        _library.impl(_name, partial(_autocast, _op(_name), _low), "AutocastPrivateUse1")


@contextmanager
def counting():
    state.counts = Counter()
    yield state.counts


@contextmanager
def room_for(size):
    """So many more bytes than are in use now."""
    gc.collect()
    state.memory = state.live + size
    try:
        yield
    finally:
        state.memory = None


@contextmanager
def like_mps():
    state.float64, torch.Tensor.is_mps = False, property(lambda self: self.device.type == "sim")
    try:
        yield
    finally:
        state.float64 = True
        del torch.Tensor.is_mps
