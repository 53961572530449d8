"""The sizes of a HunyuanDiT, and the name and shape of each of its tensors."""

from dataclasses import dataclass

from hydit.errors import InputError
from hydit.stages.layers import FREQUENCIES
from hydit.stages.stage import Shapes

PATCH = 2
LATENT_CHANNELS = 4
POOLER_HEADS = 8
IP_ADAPTER_TOKENS = 8


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name: str, size: int) -> Shapes:
    return {f"{name}.weight": (size,), f"{name}.bias": (size,)}


@dataclass(frozen=True)
class Architecture:
    """The defaults describe the released v1.2. With `style`, they describe v1.0 and v1.1."""

    depth: int = 40
    dim: int = 1408
    head_dim: int = 88
    mlp_dim: int = 6144
    out_channels: int = 8
    bert_dim: int = 1024
    bert_length: int = 77
    t5_dim: int = 2048
    t5_length: int = 256
    pooled_dim: int = 1024
    style: bool = False

    def __post_init__(self) -> None:
        if self.dim % self.head_dim or self.head_dim % 4:
            raise InputError(
                "head size {head_dim} must divide the width, {width}, and be a multiple of 4",
                head_dim=self.head_dim,
                width=self.dim,
            )
        if self.depth < 4 or self.depth % 2:
            raise InputError(
                "the DiT has {depth} blocks; its long skips need an even number, at least 4", depth=self.depth
            )

    @property
    def heads(self) -> int:
        return self.dim // self.head_dim

    @property
    def text_length(self) -> int:
        return self.bert_length + self.t5_length

    @property
    def skips(self) -> int:
        """The first `skips` blocks feed the last `skips`, in reverse."""
        return self.depth // 2 - 1

    @property
    def version(self) -> str:
        return "v1.0/v1.1" if self.style else "v1.2"

    @property
    def size_name(self) -> str:
        """As upstream's --model has it."""
        names = {(40, 1408): "DiT-g/2", (28, 1152): "DiT-XL/2"}
        return names.get((self.depth, self.dim), f"{self.depth} blocks of width {self.dim}")

    @property
    def learns_sigma(self) -> bool:
        return self.out_channels > LATENT_CHANNELS

    @property
    def beta_end(self) -> float:
        """The last beta of the noise schedule that this version was trained with."""
        return 0.03 if self.style else 0.018

    def port_sizes(self) -> dict[str, int]:
        """Return the sizes that the stages' ports name."""
        return {
            "dim": self.dim,
            "qkv_dim": 3 * self.dim,
            "heads": self.heads,
            "head_dim": self.head_dim,
            "rope_dim": self.head_dim // 2,
            "text_length": self.text_length,
            "reference_length": IP_ADAPTER_TOKENS,
            "patch": PATCH**2 * LATENT_CHANNELS,
            "predicted_patch": PATCH**2 * self.out_channels,
        }

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> "Architecture":
        """Read the sizes off a state dict with upstream's names. Raises KeyError if a telling tensor is absent."""
        mlp_dim, dim = shapes["blocks.0.mlp.fc1.weight"]
        text_length, bert_dim = shapes["text_embedding_padding"]
        positions, t5_dim = shapes["pooler.positional_embedding"]
        block_indexes = [int(name.split(".")[1]) for name in shapes if name.startswith("blocks.")]
        return cls(
            depth=1 + max(block_indexes),
            dim=dim,
            head_dim=shapes["blocks.0.attn1.q_norm.weight"][0],
            mlp_dim=mlp_dim,
            out_channels=shapes["final_layer.linear.weight"][0] // PATCH**2,
            bert_dim=bert_dim,
            bert_length=text_length - (positions - 1),
            t5_dim=t5_dim,
            t5_length=positions - 1,
            pooled_dim=shapes["pooler.c_proj.weight"][0],
            style="style_embedder.weight" in shapes,
        )

    def shapes(self) -> Shapes:
        dim = self.dim
        t5 = self.t5_dim
        extra = self.pooled_dim
        if self.style:
            extra += 6 * FREQUENCIES + dim  # The size condition's six numbers, and the style's embedding.
        shapes: Shapes = {
            "text_embedding_padding": (self.text_length, self.bert_dim),
            **_linear("mlp_t5.0", t5, 4 * t5),
            **_linear("mlp_t5.2", 4 * t5, self.bert_dim),
            "pooler.positional_embedding": (self.t5_length + 1, t5),
            **_linear("pooler.q_proj", t5, t5),
            **_linear("pooler.k_proj", t5, t5),
            **_linear("pooler.v_proj", t5, t5),
            **_linear("pooler.c_proj", t5, self.pooled_dim),
            "x_embedder.proj.weight": (dim, LATENT_CHANNELS, PATCH, PATCH),
            "x_embedder.proj.bias": (dim,),
            **_linear("t_embedder.mlp.0", FREQUENCIES, dim),
            **_linear("t_embedder.mlp.2", dim, dim),
            **_linear("extra_embedder.0", extra, 4 * dim),
            **_linear("extra_embedder.2", 4 * dim, dim),
            **_linear("final_layer.adaLN_modulation.1", dim, 2 * dim),
            **_linear("final_layer.linear", dim, PATCH**2 * self.out_channels),
        }
        if self.style:
            shapes["style_embedder.weight"] = (1, dim)
        for index in range(self.depth):
            shapes |= {f"blocks.{index}.{name}": shape for name, shape in self._block_shapes(index).items()}
        return shapes

    def controlnet_shapes(self) -> Shapes:
        """Return the DiT's embedders and its blocks up to the last skip, and the ControlNet's own linear layers."""
        absent = ("final_layer.", *(f"blocks.{index}." for index in range(self.skips, self.depth)))
        shapes = {name: shape for name, shape in self.shapes().items() if not name.startswith(absent)}
        shapes |= _linear("before_proj", self.dim, self.dim)
        for index in range(self.skips):
            shapes |= _linear(f"after_proj_list.{index}", self.dim, self.dim)
        return shapes

    def ip_adapter_shapes(self, embedding: int) -> Shapes:
        shapes = _linear("ip_adapter_clip_len_trans_block", embedding, IP_ADAPTER_TOKENS * self.bert_dim)
        shapes |= _norm("ip_adapter_img_norm_cond", self.bert_dim)
        for index in range(self.depth):
            shapes |= _linear(f"blocks.{index}.attn2.kv_proj_ip_adapter", self.bert_dim, 2 * self.dim)
            shapes |= _norm(f"blocks.{index}.attn2.k_norm_ip_adapter", self.head_dim)
        return shapes

    def _block_shapes(self, index: int) -> Shapes:
        dim = self.dim
        shapes = {
            **_linear("default_modulation.1", dim, dim),
            **_linear("attn1.Wqkv", dim, 3 * dim),
            **_linear("attn1.out_proj", dim, dim),
            **_linear("attn2.q_proj", dim, dim),
            **_linear("attn2.kv_proj", self.bert_dim, 2 * dim),
            **_linear("attn2.out_proj", dim, dim),
            **_linear("mlp.fc1", dim, self.mlp_dim),
            **_linear("mlp.fc2", self.mlp_dim, dim),
        }
        for name in ("norm1", "norm2", "norm3"):
            shapes |= _norm(name, dim)
        for name in ("attn1.q_norm", "attn1.k_norm", "attn2.q_norm", "attn2.k_norm"):
            shapes |= _norm(name, self.head_dim)
        if index >= self.depth - self.skips:
            shapes |= _norm("skip_norm", 2 * dim) | _linear("skip_linear", 2 * dim, dim)
        return shapes

    def step_flops(self, batch: int, tokens: int) -> int:
        """Return the operations in the matmuls of one step, without those that depend on the prompt alone."""
        linear = self.depth * (6 * self.dim + 2 * self.mlp_dim) + self.skips * 2 * self.dim
        attention = self.depth * 2 * (tokens + self.text_length)
        return 2 * batch * tokens * self.dim * (linear + attention)
