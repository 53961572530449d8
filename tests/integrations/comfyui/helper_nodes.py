"""Nodes for the tests, which a real ComfyUI loads. They stand in for the parts that come in one large size only."""

import copy
from types import SimpleNamespace

import comfy.controlnet
import comfy.ldm.hydit.controlnet
import comfy.ldm.lumina.controlnet
import comfy.ldm.wan.vae
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models
import torch


def node(outputs, **inputs):
    def make(function):
        attributes = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}}),
            "RETURN_TYPES": outputs,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), attributes)

    return make


NODE_CLASS_MAPPINGS = {}


@node(("CONDITIONING",), seed="INT", bert="INT", t5="INT")
def RandomText(seed, bert, t5):
    draw = torch.Generator().manual_seed(seed)
    extras = {
        "attention_mask": (torch.arange(bert) < bert - 30)[None].long(),
        "conditioning_mt5xl": torch.randn(1, t5, 2048, generator=draw),
        "attention_mask_mt5xl": (torch.arange(t5) < t5 - 100)[None].long(),
    }
    return ([[torch.randn(1, bert, 1024, generator=draw), extras]],)


@node(("CONDITIONING",), conditioning="CONDITIONING", width="INT")
def RandomControl(conditioning, width):
    """ComfyUI's own ControlNet, narrower than its loader allows."""
    torch.manual_seed(0)
    options = {"hidden_size": width, "mlp_ratio": 4, "operations": comfy.ops.manual_cast, "dtype": torch.float32}
    network = comfy.ldm.hydit.controlnet.HunYuanControlNet(**options)
    for parameter in network.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    extras = ["text_embedding_mask", "encoder_hidden_states_t5", "text_embedding_mask_t5"]
    device = comfy.model_management.get_torch_device()
    control = comfy.controlnet.ControlNet(network, compression_ratio=1, load_device=device, extra_conds=extras)
    control.set_cond_hint(torch.randn(1, 4, 32, 32), strength=0.8)
    return ([[text, {**more, "control": control}] for text, more in conditioning],)


@node(("CONDITIONING",), seed="INT", tokens="INT", width="INT")
def RandomStates(seed, tokens, width):
    return ([[torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed)), {}]],)


@node(("LATENT",), seed="INT", channels="INT", height="INT")
def RandomLatent(seed, channels, height):
    """Those of 16 channels are Qwen-Image's, which have an axis of frames. Their mean survives attention."""
    shape = (1, channels, *[1] * (channels == 16), height, 12)
    return ({"samples": 1 + torch.randn(shape, generator=torch.Generator().manual_seed(seed))},)


@node(("MODEL",), model="MODEL")
def OtherArchitecture(model):
    other = model.clone()
    other.model = copy.copy(model.model)
    other.model.model_config = type("SDXL", (), {})()
    return (other,)


@node(("MODEL",), model="MODEL")
def AsDynamic(model):
    """The class that ComfyUI's loaders use on a GPU. On the CPU it would make a plain patcher in its place."""
    dynamic = object.__new__(comfy.model_patcher.ModelPatcherDynamic)
    vars(dynamic).update(vars(model.clone()))
    dynamic.set_in_use_by_current_prompt = lambda in_use: None  # It marks pinned buffers, which need a GPU.
    return (dynamic,)


@node(("MODEL",), model="MODEL")
def RequirePlainPatcher(model):
    assert not model.is_dynamic()
    assert model.cached_patcher_init is None
    return (model,)


@node(("VAE",), dim="INT")
def RandomQwenVae(dim):
    sizes = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
    return (comfy.sd.VAE(sd=comfy.ldm.wan.vae.WanVAE(dim=dim, z_dim=16, attn_scales=[], **sizes).state_dict()),)


@node(("MODEL_PATCH", "VAE", "IMAGE"), dim="INT", layers="INT")
def RandomZControl(dim, layers):
    """ComfyUI's own ControlNet, narrower than its loader allows, and a VAE that only shrinks."""
    torch.manual_seed(0)
    sizes = {"dim": dim, "n_heads": dim // 128, "n_kv_heads": dim // 128, "n_control_layers": layers}
    options = {"refiner_control": layers == 15, "operations": comfy.ops.manual_cast, "dtype": torch.float32}
    network = comfy.ldm.lumina.controlnet.ZImage_Control(**sizes, **options)
    for parameter in network.parameters():
        parameter.data.normal_(mean=parameter.ndim == 1, std=parameter.shape[-1] ** -0.5)
    patcher = comfy.model_patcher.ModelPatcher(network, comfy.model_management.get_torch_device(), torch.device("cpu"))

    def encode(image):
        return torch.nn.functional.avg_pool2d(image.movedim(-1, 1), 8).repeat(1, 6, 1, 1)[:, :16]

    return patcher, SimpleNamespace(encode=encode, spacial_compression_encode=lambda: 8), torch.rand(1, 64, 64, 3)


@node(("MODEL",), model="MODEL", place="STRING")
def PatchOfKind(model, place):
    """It returns new tensors, where the ControlNet changes them in place."""
    patched = model.clone()
    patched.set_model_patch(lambda given: {"img": given["img"] + given["img_input"], "txt": -given["txt"]}, place)
    return (patched,)


@node(("LATENT",), sampler="SAMPLER", sigmas="STRING", model="MODEL")
def SampleToyModel(sampler, sigmas, model):
    def denoised(latents, sigma):
        return torch.sin(3 * latents + sigma)

    denoised.inner_model = SimpleNamespace(model_patcher=model)
    start = torch.linspace(-2, 2, 64).view(1, 1, 8, 8)
    return ({"samples": sampler.sampler_function(denoised, start, torch.tensor(list(map(float, sigmas.split(",")))))},)


def _allow_narrow_models():
    """ComfyUI knows Z-Image by its width, and takes Krea 2's and Qwen-Image's heads for granted."""
    detect = comfy.model_detection.detect_unet_config
    z_image = {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "time_scale": 1000.0}
    z_image |= {"ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "pad_tokens_multiple": 32}

    def narrowed(*arguments, **options):
        config = detect(*arguments, **options) or {}
        if config.get("image_model") == "lumina2":
            config |= z_image | dict.fromkeys(("n_heads", "n_kv_heads"), config["dim"] // 128)
        if config.get("image_model") == "krea2":
            config |= dict.fromkeys(("txtheads", "txtkvheads"), config["txtdim"] // 128)
        if config.get("image_model") == "qwen_image":
            dim, text_dim = arguments[0][f"{arguments[1]}txt_in.weight"].shape
            config |= {"num_attention_heads": dim // 128, "joint_attention_dim": text_dim}
        return config

    comfy.model_detection.detect_unet_config = narrowed
    small = {"unet_config": {"image_model": "lumina2", "dim": 1024}}
    comfy.supported_models.models.insert(0, type("ZImage", (comfy.supported_models.ZImage,), small))


_allow_narrow_models()
