"""Stock diffusers pipelines at tiny sizes, with seeded random weights."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH, TEXT_LEN, STEPS = 32, 11, 4
WAN_GRID, WAN_LAYERS = (5, 13, 18), 3
FLUX_GRID, FLUX_LAYERS = (1, 30, 38), 3


def wan_transformer(in_channels=4):
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=in_channels,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=48,
        num_layers=WAN_LAYERS,
    ).eval()


def flux_transformer():
    return diffusers.FluxTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=16,
        num_layers=1,
        num_single_layers=FLUX_LAYERS - 1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 10, 10),
    ).eval()


def wan_scheduler():
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


class Job:
    """A pipeline without text encoder or VAE, and a call that always gives the same latents."""

    def __init__(self, pipe, **arguments):
        pipe.set_progress_bar_config(disable=True)
        self.pipe, self.arguments = pipe, {"num_inference_steps": STEPS, "output_type": "latent", **arguments}

    pack = None  # from latents with spatial axes to the form that the pipeline takes

    def __call__(self, **changes):
        arguments = {**self.arguments, **changes}
        if isinstance(arguments.get("latents"), torch.Tensor):
            latents = arguments["latents"].clone()  # SkyReels' diffusion forcing writes to them, and returns them.
            arguments["latents"] = self.pack(latents) if self.pack else latents
        return self.pipe(**arguments, generator=torch.Generator().manual_seed(1))[0]

    @property
    def model(self):
        return self.pipe.unet if hasattr(self.pipe, "unet") else self.pipe.transformer


def wan(experts=1, **options):
    torch.manual_seed(0)
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=None,
        scheduler=wan_scheduler(),
        transformer=wan_transformer(),
        transformer_2=wan_transformer() if experts == 2 else None,
        boundary_ratio=0.8 if experts == 2 else None,
        **options,
    )
    frames, height, width = WAN_GRID
    text, negative = torch.randn(2, 1, TEXT_LEN, WIDTH)
    size = {"num_frames": 4 * frames - 3, "height": 16 * height, "width": 16 * width}
    return Job(pipe, **size, prompt_embeds=text, negative_prompt_embeds=negative, guidance_scale=1.0)


def flux():
    torch.manual_seed(0)
    absent = dict.fromkeys(["vae", "tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2"])
    pipe = diffusers.FluxPipeline(
        **absent, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), transformer=flux_transformer()
    )
    text = {"prompt_embeds": torch.randn(1, TEXT_LEN, WIDTH), "pooled_prompt_embeds": torch.randn(1, WIDTH)}
    return Job(pipe, height=16 * FLUX_GRID[1], width=16 * FLUX_GRID[2], **text)


def ddpm(out_channels=3):
    """A UNet of no known family, in a pipeline without a prompt. It has four attention layers."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, 3, out_channels, **blocks, block_out_channels=(8, 16), layers_per_block=1,
                                 norm_num_groups=2)  # fmt: skip
    pipe = diffusers.DDPMPipeline(unet.eval(), diffusers.DDIMScheduler())
    return Job(pipe, output_type="np")


def _tokenizer():
    words = ["<pad>", "</s>", "<unk>", "a", "cat", "dog"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=16
    )


_T5 = {"vocab_size": 8, "d_model": WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def complete_wan(image_to_video=False):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    return (diffusers.WanImageToVideoPipeline if image_to_video else diffusers.WanPipeline)(
        tokenizer=_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)).eval(),
        vae=vae.eval(),
        scheduler=wan_scheduler(),
        transformer=wan_transformer(in_channels=12 if image_to_video else 4),
    )


def complete_flux(pipeline_class=diffusers.FluxPipeline):
    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=1,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=4, norm_num_groups=1, shift_factor=0.0)
    return pipeline_class(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)).eval(),
        tokenizer_2=_tokenizer(),
        transformer=flux_transformer(),
    )
