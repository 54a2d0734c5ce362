"""A CUDA GPU for a CPU build of torch. Its tensors hold real values, so a whole trial runs on it.

A tensor says that it is on cuda:0, and is labelled as the CPU's while an operator computes. So our code,
peft, bitsandbytes, autocast and autograd take their CUDA branches, and mixing devices raises as on a GPU.
It proves nothing about CUDA's kernels, streams, speed, or what its libraries allocate.

relabel.cpp must be loaded before torch is imported, so this needs a process of its own: see test_cuda.py.
"""

import contextlib
import ctypes
import os
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainables.models.adapters import import_peft

aten = torch.ops.aten
LIBRARY = ctypes.CDLL(os.environ["SIMULATED_CUDA"])
LIBRARY.relabel.argtypes = [ctypes.c_void_p, ctypes.c_bool]
CROSSING = (aten._to_copy, aten.copy_, aten.set_, aten._has_compatible_shallow_copy_type)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten._unique2,
    aten.masked_select,
    aten.bincount,
)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def relabel(found, as_cuda):
    for tensor in found:
        LIBRARY.relabel(tensor._cdata, as_cuda)


class Gpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.total, self.fraction, self.capability = 8 * 2**30, 1.0, (8, 9)
        self.allocated = self.peak = 0
        self.sync_debug_mode, self.seen = 0, set()
        self.random = torch.Generator()
        self._sizes = {}
        self.recording, self.replays = None, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, given = dict(kwargs or {}), tensors((args, kwargs))
        on_gpu, asked = [tensor for tensor in given if tensor.is_cuda], kwargs.get("device")
        lands = bool(on_gpu) if asked is None else asked.type == "cuda"
        if not (on_gpu or lands):
            return operator(*args, **kwargs)
        if graph := self.recording:
            self.recording, before, self.sync_debug_mode = None, self.sync_debug_mode, "error"
            try:
                with self:
                    return graph.note(operator, args, kwargs)
            finally:
                self.recording, self.sync_debug_mode = graph, before
        self.seen.add(str(operator.overloadpacket))
        self._check(operator, args, kwargs, given, lands)
        if asked is not None and lands:
            kwargs["device"] = torch.device("cpu")
        relabel(on_gpu, False)
        try:
            with self._own_generator(operator):
                output = KERNELS.get(str(operator.overloadpacket), operator)(*args, **kwargs)
        finally:
            relabel(on_gpu, True)
        if lands:
            made = [tensor for tensor in tensors(output) if not any(tensor is one for one in given)]
            relabel(made, True)
            self._count(made)
        return output

    def _check(self, operator, args, kwargs, given, lands):
        kind = operator.overloadpacket
        if kind in INDEXING and args[0].is_cuda:  # indices may be the host's
            given = tensors((args[0], args[2:]))
        # A number on the host may take part, but cannot take the result.
        strays = [
            t
            for t in given
            if t.is_cpu
            and not hasattr(t, "is_paged")
            and (t.ndim or (operator._schema.is_mutable and t is args[0]))
        ]
        if strays and kind not in CROSSING:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        copies = kind in CROSSING[:2] and not (kwargs.get("non_blocking") or args[2:] == (True,))
        crosses = copies and any(tensor.is_cuda != lands for tensor in given)
        if self.sync_debug_mode == "error" and (kind in READING or crosses):
            raise RuntimeError("called a synchronizing CUDA operation")

    @contextlib.contextmanager
    def _own_generator(self, operator):
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            yield
            return
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.random.get_state())
        yield
        self.random.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)

    def _count(self, made):
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage._cdata not in self._sizes:
                if self.allocated + storage.nbytes() > self.fraction * self.total:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                self._sizes[storage._cdata] = storage.nbytes()
                self.allocated += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata)
        self.peak = max(self.peak, self.allocated)

    def _free(self, key):
        self.allocated -= self._sizes.pop(key)


class Graph:
    """As a CUDA graph: the same operators on the same tensors, of which recording alone changes none."""

    def capture_begin(self, pool, mode):
        self._calls, self._changed = [], []
        GPU.recording = self

    def note(self, operator, args, kwargs):
        given = tensors((args, kwargs))
        assert not any(tensor.is_cpu and tensor.ndim for tensor in given), f"{operator} reads from the host"
        if torch.Tag.inplace_view in operator.tags or operator.is_view:
            return operator(*args, **kwargs)
        kept = tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
        if operator._schema.is_mutable:
            self._changed += [(tensor, tensor.clone()) for tensor in tensors(kept[0][0])]
        output = operator(*args, **kwargs)
        made = [] if operator._schema.is_mutable else list(map(torch.detach, tensors(output)))
        self._calls.append((operator, *kept, made))
        return output

    def capture_end(self):
        GPU.recording = None
        while self._changed:
            torch.Tensor.copy_(*self._changed.pop())

    def replay(self):
        GPU.replays += 1
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            for operator, args, kwargs, made in self._calls:
                for place, found in zip(made, tensors(operator(*args, **kwargs)), strict=False):
                    place.copy_(found)

    def pool(self):
        return 0, 0


def _attention_weights(query, key, boundaries, scale, window):
    """Of the variable-length kernel, as its documentation defines it: [heads, tokens, tokens]."""
    places = torch.arange(len(query))
    rows, behind = torch.bucketize(places, boundaries, right=True), places[:, None] - places
    visible = (rows[:, None] == rows) & (behind >= -window[1]) & ((behind <= window[0]) | (window[0] < 0))
    return (
        (_by_head(query, query) @ _by_head(key, query).mT * scale)
        .masked_fill(~visible, -torch.inf)
        .softmax(-1)
    )


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _varlen(query, key, value, boundaries, _, longest, __, is_causal, scale, window, *rest):
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert (boundaries.dtype, int(boundaries[-1])) == (torch.int32, len(query))
    assert 0 <= boundaries.diff().min() <= boundaries.diff().max() <= longest
    output = _attention_weights(query, key, boundaries, scale, window) @ _by_head(value, query)
    sums = torch.zeros(query.shape[1], len(query))
    return output.transpose(0, 1).to(query.dtype).contiguous(), sums, torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(upstream, query, key, value, output, sums, boundaries, *rest):
    scale, window = rest[-2:]
    weights, upstream = _attention_weights(query, key, boundaries, scale, window), _by_head(upstream, query)
    of_weights = upstream @ _by_head(value, query).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    found = (of_scores @ _by_head(key, query), of_scores.mT @ _by_head(query, query), weights.mT @ upstream)
    return tuple(
        gradient.transpose(0, 1).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for gradient, like in zip(found, (query, key, value), strict=True)
    )


# What only CUDA has a kernel for.
KERNELS = {
    "torch_attn._varlen_attn": _varlen,
    "torch_attn._varlen_attn_backward": _varlen_backward,
    "aten.histc": lambda x, *rest: aten.histc(x.float(), *rest).to(x.dtype),
    **{
        str(soft): lambda x, dim, widen, soft=soft: soft(x.float() if widen else x, dim, False)
        for soft in (aten._softmax, aten._log_softmax)
    },
    **{
        str(soft): lambda grad, out, dim, dtype, soft=soft: soft(grad, out, dim, out.dtype).to(dtype)
        for soft in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
}


def _page_on_the_host():
    """Managed memory is a host tensor to torch here as well."""
    from bitsandbytes import functional

    def get_paged(*shape, dtype, device):
        paged = torch.empty(shape, dtype=dtype)
        paged.is_paged = True
        return paged

    vars(functional).update(get_paged=get_paged, fill=torch.Tensor.fill_, prefetch_tensor=lambda _: None)


def _plugged_in():
    import_peft()  # bitsandbytes then loads its CPU kernels
    from peft import peft_model
    from peft.utils import save_and_load

    gpu = Gpu()

    def properties(*_):
        major, minor = gpu.capability
        return SimpleNamespace(
            name="Simulated GPU",
            total_memory=gpu.total,
            major=major,
            minor=minor,
            uuid="0",
            multi_processor_count=1,
            memory_clock_rate=10**7,
            memory_bus_width=384,
        )

    def by_way_of_the_host(make):
        # torch makes these with its dispatcher switched off.
        def made(data, *args, device=None, **kwargs):
            if isinstance(data, torch.Tensor):
                return make(data, *args, device=device, **kwargs)
            tensor = make(data, *args, device="cpu", **kwargs)
            return tensor.to(torch.empty(0).device if device is None else device)

        return made

    functions = {
        "is_available": lambda: True,
        "_lazy_init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda *_: None,
        "empty_cache": lambda: None,
        "get_device_properties": properties,
        "is_bf16_supported": lambda *_, **__: True,
        "mem_get_info": lambda *_: (gpu.total - gpu.allocated, gpu.total),
        "memory_allocated": lambda *_: gpu.allocated,
        "memory_reserved": lambda *_: gpu.allocated,
        "max_memory_allocated": lambda *_: gpu.peak,
        "max_memory_reserved": lambda *_: gpu.peak,
        "reset_peak_memory_stats": lambda *_: setattr(gpu, "peak", gpu.allocated),
        "set_per_process_memory_fraction": lambda share, *_: setattr(gpu, "fraction", share),
        "get_per_process_memory_fraction": lambda *_: gpu.fraction,
        "CUDAGraph": Graph,
        "Stream": object,
        "stream": contextlib.nullcontext,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
        "manual_seed_all": gpu.random.manual_seed,
        "get_rng_state": lambda *_: gpu.random.get_state(),
        "set_rng_state": lambda state, *_: gpu.random.set_state(state),
    }
    vars(torch.cuda).update(functions)
    _page_on_the_host()
    # Two things read files straight onto a GPU where the simulation cannot follow: in Rust, and in threads.
    save_and_load.infer_device = peft_model.infer_device = lambda: "cpu"
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    torch.cuda._initialized = True  # gradient checkpointing then keeps the GPU's random state
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.tensor, torch.as_tensor = map(by_way_of_the_host, (torch.tensor, torch.as_tensor))
    torch.Tensor.new_tensor = lambda like, data, **options: torch.tensor(
        data, **{"dtype": like.dtype, "device": like.device} | options
    )
    torch.autograd.set_multithreading_enabled(False)
    return gpu


GPU = _plugged_in()  # enter it to compute on it
