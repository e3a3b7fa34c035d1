"""Hand-written PTX, for what the compiled kernels do not show."""

import re

import numpy as np
import pytest

from harness.executor import Fault, Options, Unsupported
from harness.executor.driver import Launch, TensorMap
from harness.executor.execute import execute
from harness.executor.memory import buffer_address
from harness.executor.parse import Program

pytestmark = pytest.mark.host
FRAME = """
.extern .shared .align 16 .b8 smem[];
.visible .entry test(.param .u64 out) {
  .reg .pred p; .reg .b32 tid, a, b, result; .reg .b64 at, offset;
  mov.u32 tid, %tid.x; ld.param.u64 at, [out]; mul.wide.u32 offset, tid, 4; add.s64 at, at, offset;
  BODY
  st.global.b32 [at], result; ret;
}"""
LANE = np.arange(32)


def run(body, threads=32, **options):
    pointer = buffer_address(0).to_bytes(8, "little")
    launch = Launch(
        Program(FRAME.replace("BODY", body)), (1, 1, 1), (threads, 1, 1), (1, 1, 1), 4096, 32, (pointer,)
    )
    result = np.zeros(threads, np.uint32)
    return result, execute(launch, [result], [0], Options(**options))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("prmt.b32 result, 0x33221100, 0x77665584, 0x7C41;", 0x77FF8411),
        ("bfe.s32 result, 0xA50, 4, 8;", 0xFFFFFFA5),
        ("shl.b32 result, 1, 32;", 0),
        ("div.s32 result, -7, 2;", 2**32 - 3),
        ("mul.hi.s32 result, -2, 0x7FFFFFFF;", 2**32 - 1),
        ("cvt.rn.bf16x2.f32 result, 0f3F800000, 0f40008001;", 0x3F804001),
        (
            ".reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, 0f7F800000, 0f3F880000; cvt.u32.u16 result, h;",
            0x7E38,
        ),
        (".reg .b16 h; mov.b16 h, 0xB801; cvt.rn.f16x2.e4m3x2 result, h;", 0xBC001800),
        ("cvt.rzi.s32.f32 result, 0f4F800000;", 2**31 - 1),
        ("fma.rm.f32 result, 0f3F800000, 0f3F800000, 0fB0000000;", 0x3F7FFFFF),
        ("ex2.approx.ftz.f32 result, 0fC2FE0000;", 0),
        ("max.f32 result, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("add.cc.u32 a, -1, tid; addc.u32 result, 0, 0;", LANE > 0),
        ("shfl.sync.up.b32 result, tid, 2, 0, -1;", np.where(LANE < 2, LANE, LANE - 2)),
        (
            "mov.b32 a, 0; L: add.s32 a, a, 1; setp.lt.u32 p, a, tid; @p bra L;"
            "redux.sync.add.u32 result, a, -1;",
            497,
        ),
        (  # Each lane stores its number for its neighbour, and an mbarrier counts the bytes.
            "setp.eq.u32 p, tid, 0; @p mbarrier.init.shared.b64 [smem], 1;"
            "@p mbarrier.arrive.expect_tx.shared.b64 _, [smem], 128;"
            "mov.b32 a, smem; mad.lo.u32 b, tid, 4, a;"
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [b+128], tid, [a];"
            "mbarrier.try_wait.parity.shared.b64 p, [a], 0; xor.b32 b, b, 4; ld.shared.b32 result, [b+128];",
            LANE ^ 1,
        ),
    ],
)
def test_values(body, wanted):
    np.testing.assert_array_equal(run(body)[0], wanted)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("ret; tex.1d.v4.f32.s32 result, [at];", Unsupported, "tex"),
        ("add.sat.s32 result, a, b;", Unsupported, "sat"),
        ("ld.global.b32 result, [at+4];", Fault, "out of bounds"),
        ("ld.shared.b32 result, [smem+4096];", Fault, "out of bounds"),
        ("ld.shared.v2.b32 {a, b}, [smem+4];", Fault, "misaligned"),
        ("bar.sync 1, 64;", Fault, "deadlock"),
    ],
)
def test_errors(body, error, message):
    with pytest.raises(error, match=message):
        run(body)


def test_shared_memory_starts_as_nan():
    assert np.isnan(run("ld.shared.b32 result, [smem];")[0].view(np.float32)).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("barrier", "races"), [("bar.sync 0;", 0), ("", 1)])
def test_warps_that_exchange_values(barrier, races, seed):
    body = f"""mov.b32 b, smem; mad.lo.s32 a, tid, 4, b; st.shared.b32 [a], tid; {barrier}
               xor.b32 a, a, 128; ld.shared.b32 result, [a];"""
    result, report = run(body, threads=64, seed=seed)
    assert bool(report.hazards) == races
    assert np.array_equal(result, np.arange(64) ^ 32) != races


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (4, 1), (8, 2), (128, 32)])
def test_bank_conflicts(stride, passes):
    _, report = run(
        f"mov.b32 b, smem; mad.lo.s32 a, tid, {stride}, b; ld.shared.b32 result, [a];", counters=True
    )
    assert {space: traffic.cost for (space, _), traffic in report.traffic.items()} == {
        "shared": passes,
        "global": 4,
    }


@pytest.mark.parametrize(
    "change",
    [dict(address=8), dict(strides=(2, 136)), dict(box=(64, 257)), dict(box=(4, 8)), dict(swizzle=64)],
)
def test_tensor_maps_that_the_driver_refuses(change):
    fields = dict(
        address=256, dtype=np.dtype("f2"), sizes=(64, 64), strides=(2, 128), box=(64, 8), swizzle=128
    )
    TensorMap(**fields)
    with pytest.raises(Fault, match="the driver refuses"):
        TensorMap(**fields | change)


def test_a_run_in_batches_gives_what_single_steps_give():
    """Few registers, so that most instructions overwrite what others read. A guard ends a run."""
    rng = np.random.default_rng(0)
    forms = (
        *(
            "add.s32 D, A, B;",
            "xor.b32 D, A, B;",
            "mad.lo.s32 D, A, 77, B;",
            "shr.s32 D, A, 3;",
            "mov.b32 D, A;",
        ),
        *("lop3.b32 D, A, B, tid, 0x96;", "lop3.b32 D, A, B, tid, 0x68;", "prmt.b32 D, A, B, 0x5214;"),
        *("mov.b32 {h0, h1}, A;", "mov.b32 {h2, h3}, A;", "mov.b32 D, {h3, h0};", "mov.b32 D, {h1, h2};"),
    )
    lines = [f"mad.lo.s32 r{i}, tid, {rng.integers(2**30)}, {i};" for i in range(24)]
    lines += [re.sub("[DAB]", lambda _: f"r{rng.integers(24)}", x) for x in rng.choice(forms, 300)]
    lines += ["mov.b32 result, 0;", *(f"mad.lo.s32 result, result, 31, r{i};" for i in range(24))]
    start = ".reg .b32 r<24>; .reg .b16 h<4>; setp.lt.u32 p, tid, 64;"
    (batched, report), (single, stepped) = (run(start + x + x.join(lines), threads=64) for x in (" ", " @p "))
    assert len(set(single)) == 64
    np.testing.assert_array_equal(batched, single)
    assert report.executed == stepped.executed == [2] * len(report.executed)
