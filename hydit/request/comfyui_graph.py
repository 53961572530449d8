"""The graph that ComfyUI saves in a PNG, read as the facts that AUTOMATIC1111 would have written."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from hydit.request.table import MAX_SEED

MAX_NODES = 10_000
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
_PARTS_OF_A_SAMPLER = ("guider", "noise", "sampler", "sigmas")
_SAMPLER_NAMES = {
    "euler": "Euler",
    "euler_ancestral": "Euler a",
    "res_multistep": "Res Multistep",
    "dpmpp_2m": "DPM++ 2M",
    "uni_pc_bh2": "UniPC",
    "uni_pc": "UniPC",
    "ddim": "DDIM",
    "ddpm": "DDPM",
}
_SHIFTS = ("ModelSamplingAuraFlow", "ModelSamplingSD3")
_WITHOUT_EFFECT = (
    *("CLIPLoader", "VAELoader", "VAEDecode", "Save", "Preview", "Primitive", "HyditAccelerate"),
    *("KSamplerSelect", "BasicScheduler", "RandomNoise", "CFGGuider", "BasicGuider", "ComfySwitchNode"),
)
"""How the names begin of the nodes that set nothing, or nothing but what is read from the sampler."""


class Node(NamedTuple):
    kind: str
    inputs: dict[str, Any]


class Workflow(NamedTuple):
    prompt: str
    negative: str
    facts: dict[str, str]
    loras: list[tuple[str, Any, Any]]
    """Each has a name, a strength for the DiT, and one for the text encoder."""
    other_nodes: list[str]


class _Graph:
    def __init__(self, text: str) -> None:
        entries = list(json.loads(text).items())[:MAX_NODES]
        self.nodes = {key: Node(str(node["class_type"]), dict(node["inputs"])) for key, node in entries}
        self.followed: set[int] = set()

    def linked(self, value: Any) -> Node | None:
        is_link = isinstance(value, list) and len(value) == 2
        return self.nodes.get(str(value[0])) if is_link else None

    def resolved(self, value: Any) -> Any:
        """Look through primitives and switches, to a plain value or a link to any other node."""
        for _ in self.nodes:
            node = self.linked(value)
            if node and node.kind.startswith("Primitive"):
                value = node.inputs.get("value")
            elif node and node.kind == "ComfySwitchNode" and isinstance(on := self.plain(node.inputs["switch"]), bool):
                value = node.inputs.get("on_true" if on else "on_false")
            else:
                break
        return value

    def plain(self, value: Any) -> Any:
        """Return None for a value that a node would have to compute."""
        value = self.resolved(value)
        return None if isinstance(value, list | dict) else value

    def chain(self, value: Any, *names: str) -> Iterator[Node]:
        """Yield the node behind a link, and then that behind the first of these inputs that it has, and so on."""
        for _ in self.nodes:
            node = self.linked(self.resolved(value))
            if node is None:
                return
            yield node
            value = next((node.inputs[name] for name in names if name in node.inputs), None)

    def follow(self, node: Node) -> dict[str, Any]:
        self.followed.add(id(node))
        return {name: self.plain(value) for name, value in node.inputs.items()}

    def first_sampler(self) -> Node | None:
        """A later one refines its result."""
        for node in self.nodes.values():
            earlier = self.chain(node.inputs.get("latent_image"), "samples", "pixels", "image")
            if node.kind in _SAMPLERS and not any(one.kind in _SAMPLERS for one in earlier):
                return node
        return None

    def text(self, value: Any, branch: str) -> str | None:
        for node in self.chain(value, branch, "conditioning"):
            if node.kind == "ConditioningZeroOut":
                self.follow(node)
                return ""
            if node.kind.startswith(("CLIPTextEncode", "TextEncode")):
                values = self.follow(node)
                return next((values[name] for name in ("text", "prompt", "bert") if name in values), None)
        return None


def read_workflow(text: str) -> Workflow | None:
    """Return None for a graph with no sampler. Raises the errors of JSON and of lookups for any other text."""
    graph = _Graph(text)
    sampler = graph.first_sampler()
    if sampler is None:
        return None
    graph.follow(sampler)
    links = dict(sampler.inputs)
    for part in filter(None, (graph.linked(graph.resolved(links.get(name))) for name in _PARTS_OF_A_SAMPLER)):
        links = part.inputs | links
    values = {name: graph.plain(value) for name, value in links.items()}
    seed = values.get("seed", values.get("noise_seed"))
    facts = {
        "Steps": values.get("steps"),
        "Sampler": _SAMPLER_NAMES.get(values.get("sampler_name", ""), values.get("sampler_name")),
        "Schedule type": values.get("scheduler") and str(values["scheduler"]).capitalize(),
        "CFG scale": values.get("cfg", 1),
        "Seed": seed & MAX_SEED if isinstance(seed, int) else None,  # PyTorch draws the same noise from both.
        "Denoising strength": None if values.get("denoise") == 1 else values.get("denoise"),
    }
    for node in graph.chain(links.get("latent_image")):
        if node.kind.startswith("Empty"):
            latent = graph.follow(node)
            facts["Size"] = latent.get("width") and latent.get("height") and "{width}x{height}".format(**latent)
            facts["Batch size"] = None if latent.get("batch_size") == 1 else latent.get("batch_size")
    loras = []
    for node in reversed(list(graph.chain(links.get("model"), "model"))):
        if node.kind in _SHIFTS:
            facts["Shift"] = graph.follow(node)["shift"]
        elif "strength_model" in node.inputs and "lora_name" in node.inputs:
            lora = graph.follow(node)
            loras.append((str(lora["lora_name"]), lora["strength_model"], lora.get("strength_clip")))
        elif names := node.inputs.keys() & {"unet_name", "ckpt_name"}:
            facts["Model"] = graph.follow(node)[min(names)]
    prompt = graph.text(links.get("positive", links.get("conditioning")), "positive")
    negative = graph.text(links.get("negative"), "negative")
    if prompt is None:
        facts["Prompt"] = "computed by a node"
    others = [node.kind for node in graph.nodes.values() if id(node) not in graph.followed]
    return Workflow(
        str(prompt or ""),
        str(negative or ""),
        {name: str(value) for name, value in facts.items() if value is not None},
        loras,
        [kind[:80] for kind in dict.fromkeys(others) if not kind.startswith(_WITHOUT_EFFECT)],
    )
