"""The replay cache with each kind of sampler and guidance, on the exact denoiser of Gaussian data. It has no family."""

import gc
import weakref

import diffusers as d
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindsd_kit import patch
from mindsd_kit.cache.tensors import tensors_in

STEPS, SHAPE = 30, (2, 3, 9, 11)
_ALPHAS = d.DDIMScheduler(beta_schedule="scaled_linear", beta_end=0.012).alphas_cumprod.double().numpy()


class Exact(d.ModelMixin):
    """The prompt is the data's mean."""

    def __init__(self, kind, has_variance):
        super().__init__()
        self.kind, self.has_variance = kind, has_variance
        self.spread = torch.nn.Parameter(torch.linspace(0.1, 1, SHAPE[-1], dtype=torch.float64))

    def forward(self, sample, timestep, mean):
        alpha = np.interp(float(timestep), range(1000), _ALPHAS)
        signal, noise = alpha**0.5, (1 - alpha) ** 0.5
        if self.kind == "flow_prediction":
            signal, noise = 1 - float(timestep) / 1000, float(timestep) / 1000
        clean = mean + signal * self.spread**2 / ((signal * self.spread) ** 2 + noise**2) * (sample - signal * mean)
        epsilon = (sample - signal * clean) / noise
        kinds = {"epsilon": epsilon, "sample": clean, "v_prediction": signal * epsilon - noise * clean}
        output = kinds.get(self.kind, epsilon - clean)
        return (
            torch.cat([output, 0 * output + mean.tanh() * signal], 1).float() if self.has_variance else output.float()
        )


class Loop(d.DiffusionPipeline):
    def __init__(self, unet, scheduler):
        self.register_modules(unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, steps=STEPS, scale=lambda i: 1, batched=False, rescale=0, generator=None, tiles=1, **options):
        scheduler, (x, mean) = self.scheduler, torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))
        scheduler.set_timesteps(steps)
        x = x * getattr(scheduler, "init_noise_sigma", 1)
        options.update({} if generator is None else {"generator": generator})

        def step(x, mean, i, t):
            scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
            if scale(i) == 1:
                output = self.unet(scaled, t, mean)
            else:
                if batched:
                    uncond, cond = self.unet(torch.cat([scaled] * 2), t, torch.cat([0.95 * mean, mean])).chunk(2)
                else:
                    cond, uncond = self.unet(scaled, t, mean), self.unet(scaled, t, 0.95 * mean)
                output = uncond + scale(i) * (cond - uncond)
                output *= 1 + rescale * (cond.std((1, 2, 3), keepdim=True) / output.std((1, 2, 3), keepdim=True) - 1)
            return scheduler.step(output, t, x, **options).prev_sample

        for i, t in enumerate(scheduler.timesteps):
            x = torch.cat([step(*tile, i, t) for tile in zip(x.chunk(tiles), mean.chunk(tiles), strict=True)])
        return x


def loop(name, kind="epsilon", **settings):
    if name == "FlowMatchEulerDiscrete":
        return Loop(Exact("flow_prediction", False), d.FlowMatchEulerDiscreteScheduler(shift=3.0))
    settings.update(beta_schedule="scaled_linear", beta_end=0.012, prediction_type=kind)
    settings.update({"clip_sample": False} if name.startswith("DD") else {})
    return Loop(Exact(kind, "variance_type" in settings), getattr(d, f"{name}Scheduler")(**settings))


def compare(pipe, seeded=False, **call):
    """The cached result's error, and its report."""
    results = []
    for cache in (None, {"budget": 0.5}):
        with patch(pipe, "dense", cache=cache, strict=True) as handle:
            results.append(pipe(**call, **({"generator": torch.Generator().manual_seed(1)} if seeded else {})))
    return float((results[1] - results[0]).norm() / results[0].norm()), handle.report()


KINDS = ("epsilon", "v_prediction", "sample")
ODE = [
    *((name, kind, {}) for name in ("DDIM", "EulerDiscrete", "DPMSolverMultistep") for kind in KINDS),
    *((name, "epsilon", {}) for name in ("UniPCMultistep", "DEISMultistep", "HeunDiscrete", "KDPM2Discrete", "PNDM")),
    ("PNDM", "epsilon", {"skip_prk_steps": True}),
    ("EulerDiscrete", "epsilon", {"use_karras_sigmas": True}),
    ("FlowMatchEulerDiscrete", "flow_prediction", {}),
]


@pytest.mark.parametrize(("name", "kind", "settings"), ODE, ids=str)
def test_each_sampler_and_prediction_stays_close(name, kind, settings):
    error, report = compare(loop(name, kind, **settings))
    assert error < 0.01
    assert (len(report.computed_steps), report.notes) == (len(report.computed_steps + report.cached_steps) // 2, ())


NOISY = [
    ("DDPM", {}, {}),
    ("DDPM", {"variance_type": "learned_range"}, {}),
    ("DDIM", {}, {"eta": 1.0}),
    ("EulerAncestralDiscrete", {}, {}),
    ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}, {}),
]


@pytest.mark.parametrize(("name", "settings", "call"), NOISY, ids=str)
@pytest.mark.parametrize("source", ["one", "list", "global"])
def test_a_noisy_sampler_is_replayed_with_the_noise_that_it_drew(name, settings, call, source):
    pipe, results, states = loop(name, **settings), [], []
    for cache in (None, {"budget": 0.5}):
        torch.manual_seed(0)
        generators = [torch.Generator().manual_seed(seed) for seed in range(SHAPE[0])]
        with patch(pipe, "dense", cache=cache) as handle:
            results.append(pipe(**call, generator={"one": generators[0], "list": generators}.get(source)))
        states.append(torch.cat([each.get_state() for each in (*generators, torch.default_generator)]))
    assert (results[1] - results[0]).norm() < 0.05 * results[0].norm()  # Other noise gives 0.5 or more.
    assert torch.equal(*states)
    assert (len(handle.report().cached_steps), handle.report().notes) == (STEPS // 2, ())


SCALES = {
    "steady": lambda i: 5,
    "falling": lambda i: 8 - i / 5,
    "jumping": lambda i: 2 if i < 14 else 9,
    "alternating": lambda i: (2, 9)[i % 2],
}


@pytest.mark.parametrize("name", ["DDIM", "FlowMatchEulerDiscrete"])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("batched", "rescale"), [(False, 0), (True, 0), (True, 0.7)])
def test_guidance_costs_no_accuracy_and_no_passes(name, scale, batched, rescale):
    error, report = compare(loop(name), scale=SCALES[scale], batched=batched, rescale=rescale)
    assert error < 0.01
    assert (2 * report.passes_run, report.notes) == (report.passes_asked, ())


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("interval", [range(13), range(14), range(9, 20), range(10, 21)], ids=str)
def test_guidance_on_an_interval_in_a_loop_that_does_not_announce_it(interval, batched):
    error, report = compare(loop("DDIM"), scale=lambda i: 5 if i in interval else 1, batched=batched)
    assert error < 0.01
    assert len(report.cached_steps) >= 12
    assert ["changed" in note for note in report.notes] == [True]


def test_tiles_that_each_take_a_step_are_predicted_apart():
    error, report = compare(loop("DDIM", "sample"), tiles=2)
    assert error < 0.05
    assert (report.cache_psnr, ["without replay" in note for note in report.notes]) == (None, [True])
    assert len(report.cached_steps) == STEPS // 2


class Storages(TorchDispatchMode):
    """Counts the bytes of all living tensors that were made inside it."""

    def __init__(self):
        super().__init__()
        self.living = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.living.update(x.untyped_storage() for x in tensors_in(result))
        return result

    @property
    def bytes(self):
        return sum(storage.nbytes() for storage in self.living)


class Unweighted(d.ModelMixin):
    def forward(self, hidden_states, timestep, encoder_hidden_states):
        return (hidden_states * 1,)


@pytest.mark.full
@pytest.mark.parametrize("budget", [0.5, 0.15])
@torch.no_grad()
def test_wan_14b_at_720p_needs_under_250_mb_and_frees_them_before_the_vae(budget):
    class Wan(Loop):
        def __call__(self):
            self.scheduler.set_timesteps(20)
            with Storages() as storages:
                x, held = torch.empty(1, 16, 21, 90, 160, device="meta"), []
                texts = [torch.empty(1, 512, 4096, device="meta", dtype=torch.bfloat16) for _ in range(2)]
                for t in self.scheduler.timesteps:
                    cond, uncond = (self.unet(x.bfloat16(), t, text)[0] for text in texts)
                    x = self.scheduler.step(uncond + 5 * (cond - uncond), t, x)[0]
                    held.append(storages.bytes)
            return torch.tensor(held)

    pipe = Wan(Unweighted(), d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True))
    patch(pipe, "dense")
    stock = pipe()
    patch(pipe, "dense", cache={"budget": budget})
    gc.disable()
    try:
        more = pipe() - stock
    finally:
        gc.enable()
    assert 50e6 < more.max() < 250e6
    assert more[-1] < 1e6
