"""The attention kernels, compiled for GPUs that are not there."""

import pytest

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.attention.triton import GLUON_VARIABLE
from tests.support.builds import build
from tests.support.offline import SHARED_MEMORY, in_compiling_process, oldest_triton
from tests.support.specialisations import after_warm_up

if why_not := gpu.why_missing():
    pytest.skip(why_not, allow_module_level=True)

pytestmark = pytest.mark.slow
# Of the loops that were timed on an H200: instructions, matrix products, exponents, and bytes of shared memory.
TIMED = {
    "portable bfloat16 128 64 full": (381, 12, 34, 132_104),
    "portable bfloat16 128 64 8bit": (637, 12, 68, 65_800),
    "hopper bfloat16 128 32 full": (464, 16, 66, 180_296),
    "hopper bfloat16 128 32 8bit": (493, 8, 66, 163_976),
}
MOST_STACK = 160  # bytes, all used outside the main loops; the timed kernels had up to 120


@pytest.fixture(scope="module", params=["installed", "oldest"])
def timed_builds(request):
    folder = oldest_triton() if request.param == "oldest" else None
    return in_compiling_process(build, "sm_90", list(TIMED), triton_folder=folder)


def test_the_default_kernel_compiles_as_it_was_timed():
    case = "portable bfloat16 128 64 full"
    builds = in_compiling_process(build, "sm_90", [case])
    test_the_main_loop_is_as_it_was_timed(builds, case)
    assert builds[case]["compiled_later"] == []


@pytest.mark.full
@pytest.mark.parametrize("case", TIMED)
def test_the_main_loop_is_as_it_was_timed(timed_builds, case):
    kernel, (instructions, products, exponents, shared) = timed_builds[case], TIMED[case]
    loop = kernel["loop"]
    assert kernel["name"] == f"{case.split()[0]}_attention"
    assert sum(loop.values()) <= 1.02 * instructions, loop  # Address and loop arithmetic varies by a few.
    assert (sum(count for name, count in loop.items() if "GMMA" in name), loop["MUFU"]) == (products, exponents)
    assert not {"LDL", "STL"} & loop.keys()
    assert kernel["spills"] <= (0 if case == "portable bfloat16 128 64 full" else MOST_STACK)
    assert kernel["shared"] == pytest.approx(shared, abs=1024)  # the same stages
    assert all(other["spills"] == 0 for other in kernel["others"])


@pytest.mark.full
def test_no_later_request_compiles_again(timed_builds):
    assert {case: kernel["compiled_later"] for case, kernel in timed_builds.items()} == dict.fromkeys(TIMED, [])  # noqa: RUF024


@pytest.mark.full
@pytest.mark.parametrize("case", [case for case in TIMED if "hopper" in case])
def test_what_the_gluon_barriers_rely_on(timed_builds, case):
    """One thread frees a stage for its whole warp group, so all four warps must have met after their products."""
    order = timed_builds[case]["barriers"]
    arrivals = [i for i, name in enumerate(order) if "arrive" in name]
    assert len(arrivals) >= 10
    assert all(order[i - 2 : i] == ["wgmma.wait_group", "bar.sync"] for i in arrivals)
    # With fewer at launch, the consumers would wait for ever for their 240 registers.
    assert 3 * timed_builds[case]["registers"] >= 240 + 240 + 24


MAIN = ["portable bfloat16 64 64 full", "portable float16 128 64 full"]
OTHERS = [
    "portable bfloat16 128 64 8bit",
    "portable float16 72 100 full",
    "portable bfloat16 256 64 full",
    "portable bfloat16 256 64 8bit",
    *(f"portable float32 {size} 64 full" for size in (64, 128, 256)),
]
ONLY_ON = {"sm_90": ["hopper float16 64 128 full", "hopper float16 64 64 8bit", "hopper bfloat16 128 128 8bit"]}


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "gfx942"])
def test_compiles_and_fits(architecture):
    kernels = in_compiling_process(build, architecture, [*MAIN, *OTHERS, *ONLY_ON.get(architecture, [])])
    for case, kernel in kernels.items():
        assert all(each["shared"] <= SHARED_MEMORY[architecture] for each in (kernel, *kernel["others"])), case
        assert (kernel["name"], kernel["compiled_later"]) == (f"{case.split()[0]}_attention", []), case
    matrix_unit = {"sm_90": "wgmma", "gfx942": "v_mfma"}.get(architecture, "mma.sync")
    for case in MAIN:
        assert kernels[case]["spills"] == 0, kernels[case]
        assert matrix_unit in kernels[case]["features"]
        assert architecture == "gfx942" or "cp.async" in kernels[case]["features"]  # loads overlap the arithmetic


@pytest.mark.parametrize(
    ("config", "gluon", "names"),
    [
        ({"precision": "auto"}, "0", ["Wan 1.3B"]),
        pytest.param({"precision": "auto"}, "1", ["Wan 14B", "Hunyuan", "FLUX"], marks=pytest.mark.full),
        pytest.param({"rules": [{"layers": 1, "method": "window"}]}, "0", ["Hunyuan", "FLUX"], marks=pytest.mark.full),
    ],
)
def test_warmup_compiles_and_checks_every_binary_of_a_real_call(config, gluon, names, monkeypatch):
    monkeypatch.setenv(GLUON_VARIABLE, gluon)
    for model, kernels in in_compiling_process(after_warm_up, config, names).items():
        attention = "hopper_attention" if gluon == "1" else "portable_attention"
        assert attention in kernels["launched"] or "4096 tokens" in model, model  # That one is never sparse.
        assert (kernels["new"], kernels["unchecked"]) == ([], []), model
