import diffusers as d
import pytest

from mindsd_kit import MindsdError
from mindsd_kit.loading import schedulers
from mindsd_kit.loading.checkpoint import Checkpoint
from tests.support import pipelines

OWN = {
    "ddpm": (d.DDPMPipeline, d.DDPMScheduler(beta_end=0.03)),
    "sd": (d.StableDiffusionPipeline, d.PNDMScheduler(beta_end=0.03, prediction_type="v_prediction")),
    "wan": (d.WanPipeline, pipelines.wan_scheduler()),
    "shifted": (d.WanPipeline, d.FlowMatchEulerDiscreteScheduler(shift=7.0)),
    "hunyuan": (d.HunyuanVideoPipeline, d.FlowMatchEulerDiscreteScheduler(shift=7.0)),
    "cog": (d.CogVideoXPipeline, d.CogVideoXDDIMScheduler()),
    "playground": (d.StableDiffusionXLPipeline, d.EDMDPMSolverMultistepScheduler(sigma_max=70.0)),
}


def chosen(model, name, shift=None):
    pipeline_class, scheduler = OWN[model]
    pipe = type("Pipe", (), {"components": {"scheduler": scheduler}, "scheduler": scheduler})()
    checkpoint = Checkpoint.of(pipe)
    checkpoint.pipeline_class = pipeline_class
    return schedulers.replacement(checkpoint, name, shift)["scheduler"]


@pytest.mark.parametrize(
    ("model", "name", "shift", "kind", "settings"),
    [
        ("ddpm", " DDIM", None, d.DDIMScheduler, {"beta_end": 0.03, "clip_sample": True}),
        ("sd", "ddim", None, d.DDIMScheduler, {"clip_sample": False}),
        ("playground", "euler", None, d.EDMEulerScheduler, {"sigma_max": 70}),
        ("ddpm", "dpmsolvermultistepscheduler", None, d.DPMSolverMultistepScheduler, {"beta_end": 0.03}),
        ("sd", "euler", None, d.EulerDiscreteScheduler, {"prediction_type": "v_prediction"}),
        ("sd", "Euler-A", None, d.EulerAncestralDiscreteScheduler, {"beta_end": 0.03}),
        ("sd", "unipc", None, d.UniPCMultistepScheduler, {"use_flow_sigmas": False}),
        ("wan", "euler", None, d.FlowMatchEulerDiscreteScheduler, {"shift": 3}),
        ("wan", "euler", 5, d.FlowMatchEulerDiscreteScheduler, {"shift": 5}),
        ("wan", "dpm", 5, d.DPMSolverMultistepScheduler, {"flow_shift": 5, "use_flow_sigmas": True}),
        ("shifted", "unipc", None, d.UniPCMultistepScheduler, {"flow_shift": 7, "prediction_type": "flow_prediction"}),
        ("cog", "dpm", None, d.CogVideoXDPMScheduler, {"snr_shift_scale": 3}),
    ],
)
def test_a_name_picks_the_class_that_suits_the_model_and_keeps_its_schedule(model, name, shift, kind, settings):
    scheduler = chosen(model, name, shift)
    assert type(scheduler) is kind
    assert {key: scheduler.config[key] for key in settings} == settings


@pytest.mark.parametrize(
    ("model", "name", "shift", "message"),
    [
        ("ddpm", "ddin", None, "did you mean 'ddim'"),
        ("ddpm", "AutoencoderKL", None, "is not known"),
        ("ddpm", "euler", None, "does not scale the model's input.*choose from: ddim, ddpm, dpm"),
        ("ddpm", "unipc", None, "passes generator to step"),
        ("sd", "FlowMatchEulerDiscreteScheduler", None, "no flow-matching model"),
        ("sd", "euler", 3, "has no flow shift"),
        ("wan", "ddim", None, "is a flow-matching model"),
        ("hunyuan", "dpm", None, "passes sigmas to set_timesteps"),
        ("playground", "ddim", None, "another noise schedule; choose from: dpm, euler"),
        ("sd", "EDMEulerScheduler", None, "another noise schedule"),
        ("cog", "euler", None, "noise schedule|no flow-matching"),
    ],
)
def test_one_that_would_fail_or_make_noise_is_refused(model, name, shift, message):
    with pytest.raises(MindsdError, match=message):
        chosen(model, name, shift)
