"""Making the parts of a model from scratch, and saving them as a diffusers folder."""

import contextlib
import io
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hydit.backends.checks import random_like
from hydit.catalog.configs import Card, words
from hydit.catalog.layout import SCHEDULER
from hydit.families.hunyuandit import (
    BERT_FOLDER,
    BERT_TOKENIZER_FOLDER,
    DIFFUSERS,
    FAMILY,
    T5_FOLDER,
    T5_TOKENIZER_FOLDER,
)
from hydit.families.hunyuandit.architecture import Architecture
from hydit.families.hunyuandit.dit import HunyuanDiT, reorder_heads
from hydit.families.hunyuandit.keys import DIFFUSERS_NAMING, diffusers_config
from hydit.families.hunyuandit.text_encoders import PAD, T5_END
from hydit.host.files import write_atomically
from hydit.weights.pretrained import reading


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of every part. The defaults are those of the released v1.2."""

    arch: Architecture = Architecture()  # noqa: RUF009
    encoder_layers: int = 24
    encoder_head_dim: int = 64
    bert_vocabulary: int = 47020
    t5_vocabulary: int = 250112
    vae_channels: tuple[int, ...] = (128, 256, 512, 512)
    vae_layers: int = 2
    vae_groups: int = 32

    def bert(self) -> Any:
        from transformers import BertConfig, BertModel

        dim = self.arch.bert_dim
        config = BertConfig(
            vocab_size=self.bert_vocabulary,
            hidden_size=dim,
            intermediate_size=4 * dim,
            num_hidden_layers=self.encoder_layers,
            num_attention_heads=dim // self.encoder_head_dim,
            max_position_embeddings=self.arch.bert_length,
        )
        return BertModel(config).eval()

    def t5(self) -> Any:
        from transformers import T5Config, T5EncoderModel

        dim = self.arch.t5_dim
        config = T5Config(
            vocab_size=self.t5_vocabulary,
            d_model=dim,
            d_ff=dim * 5 // 2,
            d_kv=self.encoder_head_dim,
            num_layers=self.encoder_layers,
            num_heads=dim // self.encoder_head_dim,
            feed_forward_proj="gated-gelu",
        )
        return T5EncoderModel(config).eval()

    def vae(self) -> Any:
        from diffusers import AutoencoderKL

        sizes = FAMILY.vae.config(self.vae_channels, self.vae_layers, self.vae_groups)
        return AutoencoderKL(**sizes, scaling_factor=0.13025, force_upcast=False).eval()


def save_tokenizers(root: Path, sentences: Sequence[str], pieces: int) -> None:
    """Small vocabularies, fitted to `sentences`."""
    from sentencepiece import SentencePieceTrainer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(words(" ".join(sentences))))]
    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # One rule, for the no-break space: transformers cannot read a model with none, and the usual set is 240 KB.
        Path("rules.tsv").write_text("A0\t20\n")
        SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            vocab_size=pieces,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_tsv="rules.tsv",
            num_threads=1,
            minloglevel=2,
            pad_id=PAD,
            eos_id=T5_END,
            unk_id=2,
            bos_id=-1,
        )
    write_atomically(root / BERT_TOKENIZER_FOLDER / "vocab.txt", "".join(f"{word}\n" for word in vocabulary).encode())
    write_atomically(root / T5_TOKENIZER_FOLDER / "spiece.model", model.getvalue())
    _write_json(root / T5_TOKENIZER_FOLDER / "tokenizer_config.json", {"extra_ids": 0})


def save_models(root: Path, dit: HunyuanDiT, bert: Any, t5: Any, vae: Any, beta_end: float) -> None:
    """Save the models in fp16, so that stock diffusers loads the folder too."""
    with reading(root):
        for model, folder in ((bert, BERT_FOLDER), (t5, T5_FOLDER), (vae, DIFFUSERS.vae)):
            model.half().save_pretrained(root / folder)
    config = {"_class_name": "HunyuanDiT2DModel", **diffusers_config(dit.arch)}
    _write_json(root / DIFFUSERS.dit / "config.json", config)
    weights = {name: reorder_heads(name, tensor, dit.arch, undo=True) for name, tensor in dit.weights.items()}
    state = DIFFUSERS_NAMING.state(weights)
    tensors = {name: tensor.detach().to("cpu", torch.float16, copy=True) for name, tensor in state.items()}
    save_file(tensors, root / DIFFUSERS.dit_choices(None)[0])
    scheduler = {"beta_start": 0.00085, "beta_end": beta_end, "beta_schedule": "scaled_linear", "steps_offset": 1}
    _write_json(root / SCHEDULER, {**scheduler, "prediction_type": "v_prediction", "clip_sample": False})
    index = {
        "_class_name": "HunyuanDiTPipeline",
        "requires_safety_checker": False,
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
        "scheduler": ["diffusers", "DDPMScheduler"],
        DIFFUSERS.dit: ["diffusers", "HunyuanDiT2DModel"],
        DIFFUSERS.vae: ["diffusers", "AutoencoderKL"],
        BERT_FOLDER: ["transformers", "BertModel"],
        BERT_TOKENIZER_FOLDER: ["transformers", "BertTokenizer"],
        T5_FOLDER: ["transformers", "T5EncoderModel"],
        T5_TOKENIZER_FOLDER: ["transformers", "T5Tokenizer"],
    }
    _write_json(root / "model_index.json", index)


def save_random_model(root: Path, sizes: ModelSizes, device: torch.device) -> None:
    """Save a whole model with seeded random weights. It is as fast as a trained one, and draws noise."""
    save_tokenizers(root, ["a cat on a mat, the quick brown fox jumps over the lazy dog", "一只小猫"], pieces=64)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        models = (sizes.bert(), sizes.t5(), sizes.vae())
    beta_end = sizes.arch.beta_end
    save_models(root, random_dit(sizes.arch, device, torch.float16), *models, beta_end)
    Card(description="random weights").write(root)
    del models
    torch.cuda.empty_cache()


def _write_json(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(record, indent=1).encode() + b"\n")


def random_dit(arch: Architecture, device: torch.device, dtype: torch.dtype, seed: int = 0) -> HunyuanDiT:
    generator = torch.Generator(device).manual_seed(seed)
    return HunyuanDiT(arch, random_like(HunyuanDiT.meta(arch, dtype).weights, generator))
