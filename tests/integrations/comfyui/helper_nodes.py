"""Nodes for the tests, which a real ComfyUI loads. They stand in for the parts that come in one large size only."""

import comfy.controlnet
import comfy.ldm.hydit.controlnet
import comfy.model_management
import comfy.ops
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


@node(("MODEL",), model="MODEL")
def OtherArchitecture(model):
    other = model.clone()
    other.model = type("SDXL", (torch.nn.Module,), {})()
    return (other,)
