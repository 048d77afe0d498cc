"""The choice of placement, from sizes alone, and the amounts that it is given."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindsd_kit import free_memory
from mindsd_kit.loading.memory import hardware
from mindsd_kit.loading.memory.hardware import GB, Hardware
from mindsd_kit.loading.memory.plan import Need, choose

CUDA = torch.device("cuda")


def need(stage, rest, block, count, activations, pins=False):
    blocks = {f"blocks.{index}": int(block * GB) for index in range(count)}
    pinned = {name: size * 3 // 2 for name, size in blocks.items() if pins}
    return Need(stage, {"": int(rest * GB), **blocks}, int(activations * GB), pinned)


def wan(decode=5, pins=False):
    expert = need("denoise", 0.5, 0.7, 40, 9, pins)
    others = {"text_encoder": need("encode", 2.1, 0.39, 24, 0.7), "vae": need("decode", 0.5, 0, 0, decode)}
    return {**others, "transformer": expert, "transformer_2": expert}


def leaving(plan):
    return {name for name, place in plan.places.items() if not place.stays}


def test_room_is_freed_only_where_it_is_needed():
    assert choose(wan(), Hardware(CUDA, 141 * GB, 200 * GB)).is_resident
    plan = choose(wan(), Hardware(CUDA, 75 * GB, 200 * GB))
    assert leaving(plan) == {"text_encoder"}
    assert (plan.places["transformer"].evicts, plan.places["vae"].evicts) == ({"text_encoder"}, {"text_encoder"})
    plan = choose(wan(decode=18), Hardware(CUDA, 85 * GB, 200 * GB))
    assert (plan.places["transformer"].evicts, plan.places["vae"].evicts) == (set(), {"text_encoder"})
    plan = choose(wan(), Hardware(CUDA, 48 * GB, 200 * GB))
    assert not any(place.streamed for place in plan.places.values())
    assert "transformer" in plan.places["transformer_2"].evicts


def test_resident_blocks_fill_the_device_and_are_spread_out():
    plan = choose(wan(), Hardware(CUDA, 24 * GB, 200 * GB))
    resident = [index for index in range(40) if f"blocks.{index}" not in plan.places["transformer"].streamed]
    assert 24 * GB - 0.7 * GB < plan.peaks["transformer"] <= 24 * GB
    assert resident[0] == 0
    assert max(b - a for a, b in zip(resident, [*resident[1:], 40], strict=True)) <= 5


def test_the_text_encoder_goes_to_disk_before_any_denoiser():
    plan = choose(wan(), Hardware(CUDA, 24 * GB, 64 * GB))
    assert plan.fits
    assert [name for name, place in plan.places.items() if place.on_disk and name != "vae"] == ["text_encoder"]


@given(st.floats(2, 150), st.floats(1, 150), st.booleans(), st.booleans())
def test_a_plan_keeps_its_limits_whatever_runs_in_whatever_order(memory, host, pins, is_cpu):
    needs, device = wan(pins=pins), torch.device("cpu") if is_cpu else CUDA
    limits = Hardware(device, int(memory * GB), int((memory if is_cpu else host) * GB))
    plan = choose(needs, limits)
    assert plan.fits or memory < 14 or host < 4
    present, parts = {name for name, place in plan.places.items() if place.stays}, plan.to_dict()["components"]
    for name in ["text_encoder", "vae", "transformer", "transformer_2", "vae", "transformer", "text_encoder"]:
        present = (present - plan.places[name].evicts) | {name}
        held = sum(
            size
            for each in present
            for part, size in needs[each].parts.items()
            if part not in plan.places[each].streamed
        )
        assert (
            held + needs[name].activations + 1.4 * GB * bool(plan.places[name].streamed and "trans" in name)
            <= plan.peaks[name]
        )
    assert sum(part["host_bytes"] for part in parts.values()) <= plan.host_bytes
    assert sum(part["pinned_bytes"] for part in parts.values()) <= limits.host_memory / 2


@pytest.mark.parametrize(
    ("text", "amount"), [("24GB", 24 * GB), (" 24 gb ", 24 * GB), ("24G", 24 * GB), ("1.5GiB", 3 << 29), (8e9, 8 * GB)]
)
def test_amounts_as_people_write_them(text, amount):
    assert hardware.parse_bytes(text, "memory") == amount


@pytest.mark.parametrize(
    ("groups", "files", "room"),
    [
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 50\n"}, [650]),
        ("0::/pod/job", {"pod/job/memory.max": "max\n", "pod/memory.max": "800\n"}, [800]),
        (
            "3:cpu:/a\n4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": "500", "memory/memory.stat": "total_rss 20"},
            [480],
        ),
        ("0::/user.slice", {}, []),
    ],
)
def test_a_containers_limit_is_read(tmp_path, groups, files, room):
    for name, text in {"cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory.container_room(tmp_path / "cgroup", tmp_path) == room


def test_the_host_is_shared_among_ranks_within_the_container(monkeypatch):
    monkeypatch.setattr(free_memory, "container_room", lambda: [0])
    held = hardware.host_memory()
    monkeypatch.setattr(free_memory, "container_room", lambda: [GB // 2])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert hardware.host_memory() - held == pytest.approx(GB / 4, rel=0.1)
