"""Fills gaps in jax's Mosaic GPU interpreter (0.11.2 and 0.12.2). Test-only: it patches private code.

install() adds
  * predicated TMA stores, which every emit_pipeline with out_specs issues, and reduction_op="add";
  * wgmma with A in registers and pl.run_state(ACC.init(...)), both missing from 0.11.2;
  * plgpu.atomic_add, plgpu.mma and `acc[...] = value`;
  * race checks on wgmma's shared-memory operands, from issue until wgmma_wait (jax makes none).
"""

import collections
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu import core
from jax._src.pallas.mosaic_gpu import primitives as prims
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as cb
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret as ji
from jax._src.pallas.mosaic_gpu.interpret import shared_memory
from jax._src.state import discharge, types

_lock = threading.Lock()
_stock_store = cb.copy_smem_to_gmem
_stock_interpret = ji.JaxprInterpreter.interpret
_stock_inline = ji.JaxprInterpreter._interpret_inline_mgpu_p


def _locate(key, transforms):
    key = cb.HostAllocationKey.from_array(key)
    transforms = getattr(cb, "_remove_noop_transforms", tuple)(transforms)  # 0.11.2 only.
    return key, cb._get_shared_memory().access(key, jax.tree.map(int, transforms))


def _read(place, thread):
    return np.array(cb._get_shared_memory().get_buffer_content(*place, thread)[0])


def _add(place, value, thread):
    """Atomic and in bounds. Not race-checked."""
    with _lock:
        old = _read(place, thread)
        cb._get_shared_memory().store_buffer_content(*place, old + np.asarray(value, old.dtype), thread)


@cb.fail_on_exception
def _store(*, token, thread, predicate, reduction_op, **kw):
    skipped = predicate is not None and not predicate
    if not skipped and reduction_op != "add":
        return _stock_store(token=token, thread=thread, predicate=None, reduction_op=reduction_op, **kw)
    if not skipped:
        src, dst = (
            _locate(kw[f"{s}_allocation_key_as_array"], kw[f"{s}_transforms"]) for s in ("src", "dst")
        )
        shape = tuple(cb._get_shared_memory().buffer_shape_and_dtype(dst[0]).shape)
        if clipped := cb._clip_store_to_shape(dst[1], _read(src, thread), shape):  # As TMA does.
            _add((dst[0], clipped[0]), clipped[1], thread)
    memory = cb._get_shared_memory()
    if memory.detect_races:  # Still a group for wait_smem_to_gmem to count.
        clock = memory.incr_clock(thread)
        memory.add_copy_smem_to_gmem_clocks(thread, clock.copy(), clock.copy())
    return token


def _in_flight(thread):
    return vars(cb._get_shared_memory()).setdefault("wgmmas", collections.defaultdict(list))[thread]


@cb.fail_on_exception
def _issue(*, token, thread, acc, a, b, source_info):
    memory, values, held, clock = cb._get_shared_memory(), [], [], None
    if memory.detect_races:  # Like a TMA copy, the read runs on a pseudo-thread of the async proxy.
        clock = memory.incr_clock(thread)
        clock.inc(memory.get_next_tma_thread_id())
    for operand in (a, b):
        if isinstance(operand, tuple):
            place = _locate(*operand)
            if clock is not None:
                cb.get_races().check_read(
                    thread, clock.async_smem_clock.copy(), *place, source_info=source_info
                )
            operand = _read(place, thread)
            held.append((place, operand))
        values.append(np.asarray(operand))
    _in_flight(thread).append((clock, held))
    wide = np.int32 if jnp.issubdtype(values[0].dtype, jnp.integer) else np.float32
    _add(_locate(*acc), values[0].astype(wide) @ values[1].astype(wide), thread)
    return token


@cb.fail_on_exception
def _retire(*, token, thread, keep):
    memory, queue = cb._get_shared_memory(), _in_flight(thread)
    while len(queue) > keep:
        clock, held = queue.pop(0)
        held = [
            (place, seen) for place, seen in held if place[0] in memory.mem
        ]  # A pipeline's buffers may be gone.
        if any(_read(place, thread).tobytes() != seen.tobytes() for place, seen in held):
            raise RuntimeError("RACE DETECTED: a wgmma operand was overwritten before wgmma_wait")
        if clock is not None:
            with memory.lock:
                memory.clocks[thread].update(clock)
    return token


@cb.fail_on_exception
def _atomic(*, token, thread, ref, value):
    _add(_locate(*ref), value, thread)
    return token


def _call(self, fn, token, **kw):
    return callback.io_callback(fn, cb.TOKEN_SHAPE_DTYPE, token=token, thread=self.thread, **kw)


def _wgmma(self, eqn, token, args):
    trees = [eqn.params[f"{n}_transforms_tree"] or jax.tree.structure([]) for n in ("acc", "a", "b")]
    transforms = jax.tree.unflatten(jax.tree_util.treedef_tuple(trees), args[3:])
    acc, a, b = (
        ji.resolve_ref(v.aval, x, t) if isinstance(v.aval, types.AbstractRef) else x
        for v, x, t in zip(eqn.invars, args, transforms)
    )
    return _call(self, functools.partial(_issue, source_info=eqn.source_info), token, acc=acc, a=a, b=b), []


def _wait(self, eqn, token, args):
    return _call(self, _retire, token, keep=eqn.params["n"]), []


def _deref(self, eqn, token, args):
    if eqn.params["wait_n"] is not None:
        token = _call(self, _retire, token, keep=eqn.params["wait_n"])
    token, value = self._interpret_wgmma_accumulator_deref_p(eqn, token, lambda: args)
    return token, [value]


def _run_state(self, eqn, token, args):
    where = dict(mesh_location=self.mesh_location, thread=self.thread, source_info=eqn.source_info)
    owned = [i for i, v in enumerate(eqn.invars) if not isinstance(v.aval, types.AbstractRef)]
    keys, outs = list(args), list(args)
    for i in owned:
        token, request = cb.call_make_allocation_request_array(
            token=token,
            compute_unit=self.thread,
            initial_ref_count=1,
            memory_space_id=shared_memory.get_memory_space_idx(core.MemorySpace.REGS),
        )
        token, keys[i] = cb.call_allocate_buffer(
            token=token, allocation_request_as_array=request, value=args[i], **where
        )
    token, _ = self.interpret(eqn.params["jaxpr"], token, *keys)
    token = _call(self, _retire, token, keep=0)
    for i in owned:
        token, outs[i] = cb.call_get(
            token=token,
            result_shape_and_dtype=eqn.invars[i].aval,
            allocation_key_as_array=keys[i],
            transforms=(),
            **where,
        )
        token = cb.call_deallocate_buffer(token=token, allocation_key_as_array=keys[i], **where)
    return token, outs


def _atomic_store(self, eqn, token, args):
    if eqn.params["atomic_type"] != prims.AtomicOpType.ADD:
        raise NotImplementedError(eqn.params["atomic_type"])
    ref, transforms, value = eqn.params["args_tree"].unflatten(args)
    return _call(
        self, _atomic, token, ref=ji.resolve_ref(eqn.invars[0].aval, ref, transforms), value=value
    ), []


@cb.fail_on_exception
def _overwrite(*, token, thread, acc, value):
    """Not race-checked: registers are private, and each block reuses the last one's keys."""
    cb._get_shared_memory().store_buffer_content(*_locate(acc, ()), np.array(value), thread)
    return token


def _acc_store(self, eqn, token, args):
    return _call(self, _overwrite, _call(self, _retire, token, keep=0), acc=args[0], value=args[1]), [args[0]]


def _mma(self, eqn, token, args):
    acc, a, b = args
    return token, [acc + a.astype(acc.dtype) @ b.astype(acc.dtype)]


_RULES = {
    prims.wgmma_ref_p: _wgmma,
    prims.wgmma_wait_p: _wait,
    prims.wgmma_accumulator_deref_p: _deref,
    discharge.run_state_p: _run_state,
    prims.atomic_store_p: _atomic_store,
    prims.mma_p: _mma,
    prims.wgmma_accumulator_store_p: _acc_store,
}


def _interpret(self, jaxpr, token, *args):
    # jax dispatches with a `match`, so our equations travel through its inline_mgpu branch.
    eqns = [
        e.replace(primitive=prims.inline_mgpu_p, params={"shimmed": e}) if e.primitive in _RULES else e
        for e in jaxpr.eqns
    ]
    return _stock_interpret(self, jaxpr.replace(eqns=eqns), token, *args)


def _inline(self, eqn, token, get_invals):
    if (original := eqn.params.get("shimmed")) is None:
        return _stock_inline(self, eqn, token, get_invals)
    return _RULES[original.primitive](self, original, token, list(get_invals()))


def install():
    cb.copy_smem_to_gmem = _store
    ji.JaxprInterpreter.interpret = _interpret
    ji.JaxprInterpreter._interpret_inline_mgpu_p = _inline
