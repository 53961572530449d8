"""The miniature's prompts and instructions, its tokenizer, and the training of its Qwen3."""

import json
import logging
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.captions import COLOURS, PLACES, SHAPES, SIZES, Scene, english, training_scenes, varied_caption
from demo.captions import VOCABULARY as DESCRIBING_WORDS
from hydit.components.chat import CHAT_TEMPLATE, PLACEHOLDER, render_chat

log = logging.getLogger(__name__)

TEXT_LENGTH = 512
HIDDEN_LAYERS = (9, 18, 27)
PROMPT_LENGTH = 24
"""No prompt in its template has more tokens."""
SAMPLED_PADDING = 4
"""In training, so many tokens stand for all the padding after PROMPT_LENGTH."""
NOTHING = Scene(-1, -1, -1)
CENTRE = 0
MEDIUM = 1
"""A prompt that names no place or size means these. Leaving the choice to the noise takes far longer to learn."""
CLASSES = (len(SHAPES), len(COLOURS), len(COLOURS), len(PLACES), len(SIZES))
"""For each field of a Scene, its number of values."""
VOCABULARY = DESCRIBING_WORDS | {"edits": ["make the", "把", "变成"]}


class Caption(NamedTuple):
    meant: Scene
    text: str


def completed(scene: Scene) -> Scene:
    return scene._replace(
        place=CENTRE if scene.place < 0 else scene.place,
        size=MEDIUM if scene.size < 0 else scene.size,
    )


def instruction(before: Scene, after: Scene, language: int) -> Caption:
    """The two scenes differ in their colour, or in their background. The language is 0 for English."""
    is_background = before.background != after.background
    said = NOTHING._replace(**{"background": after.background} if is_background else {"colour": after.colour})
    subject = ("background", "背景") if is_background else list(SHAPES.items())[after.shape]
    colour = list(COLOURS.items())[after.background if is_background else after.colour]
    return Caption(said, ("make the {} {}", "把{}变成{}")[language].format(subject[language], colour[language]))


def every_instruction() -> list[Caption]:
    captions = []
    for shape in range(len(SHAPES)):
        before = Scene(shape, -1, -1)
        for colour in range(len(COLOURS)):
            for after in (before._replace(colour=colour), before._replace(background=colour)):
                captions += [instruction(before, after, language) for language in (0, 1)]
    captions += [Caption(said, text.capitalize()) for said, text in captions]
    captions += [Caption(said, text + ("." if text.isascii() else "。")) for said, text in captions]
    return list(dict.fromkeys(captions))


def every_caption() -> list[Caption]:
    rng = random.Random(0)
    varied = [varied_caption(scene, rng) for scene in training_scenes() for _ in range(6)]
    described = [Caption(completed(said), text) for said, text in varied]
    described += [Caption(scene, english(scene)) for scene in training_scenes()]
    return described + 8 * every_instruction() + 200 * [Caption(NOTHING, "")]


def train_tokenizer(captions: Sequence[Caption]) -> Any:
    """Each word is a token."""
    from tokenizers.pre_tokenizers import ByteLevel
    from tokenizers.trainers import BpeTrainer
    from transformers import Qwen2Tokenizer

    learner = Qwen2Tokenizer().backend_tokenizer
    in_english = [caption.text for caption in captions if caption.text.isascii()]
    in_chinese = [phrase for phrases in VOCABULARY.values() for phrase in phrases if not phrase.isascii()]
    trainer = BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    learner.train_from_iterator([*in_english, *in_chinese, "user", "assistant", "\n\n", "，", "。"], trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Qwen2Tokenizer(vocab=learnt["vocab"], merges=merges, chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], special_tokens=True)
    return tokenizer


def tokenize(tokenizer: Any, texts: Sequence[str]) -> Tensor:
    """Return [texts, PROMPT_LENGTH + SAMPLED_PADDING]."""
    template = render_chat(tokenizer, enable_thinking=False)
    chats = [template.replace(PLACEHOLDER, text) for text in texts]
    ids = tokenizer(chats, padding="max_length", max_length=PROMPT_LENGTH, return_tensors="pt").input_ids
    return F.pad(ids, (0, SAMPLED_PADDING), value=tokenizer.pad_token_id)


def sampled_positions(device: torch.device) -> Tensor:
    padding = torch.randint(PROMPT_LENGTH, TEXT_LENGTH, (SAMPLED_PADDING,), device=device)
    return torch.cat([torch.arange(PROMPT_LENGTH, device=device), padding])


def encode(encoder: Any, ids: Tensor) -> Tensor:
    """Return the states that the DiT takes, [texts, tokens, joint_attention_dim]."""
    outputs = encoder.model(
        ids,
        attention_mask=ids != encoder.config.pad_token_id,
        position_ids=sampled_positions(ids.device)[None],
        output_hidden_states=True,
        use_cache=False,
    )
    return torch.cat([outputs.hidden_states[layer] for layer in HIDDEN_LAYERS], dim=-1)


def new_encoder(tokenizer: Any) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=HIDDEN_LAYERS[-1] + 1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=True,
    )
    encoder = Qwen3ForCausalLM(config)
    torch.nn.init.normal_(encoder.model.embed_tokens.weight, std=0.5)
    return encoder


def _one_hot(scenes: Tensor, width: int) -> Tensor:
    """Return [scenes, width], with a channel for each value of each field."""
    fields = zip(scenes.unbind(1), CLASSES, strict=True)
    channels = torch.cat([values[:, None] == torch.arange(count) for values, count in fields], dim=1)
    return F.pad(channels.float(), (0, width - sum(CLASSES)))


def train_encoder(tokenizer: Any, captions: Sequence[Caption], steps: int) -> Any:
    """Each token of the padding learns to hold what the prompt means, whatever its words and language."""
    encoder = new_encoder(tokenizer)
    ids = tokenize(tokenizer, [caption.text for caption in captions])
    meanings = _one_hot(torch.tensor([caption.meant for caption in captions]), encoder.config.hidden_size)
    targets = 2 * meanings.repeat(1, len(HIDDEN_LAYERS))[:, None].expand(-1, SAMPLED_PADDING, -1)
    parameters = list(encoder.parameters())
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.98), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        rows = torch.randint(len(captions), (32,))
        loss = F.mse_loss(encode(encoder, ids[rows])[:, PROMPT_LENGTH:], targets[rows])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        rates.step()
        if (step + 1) % max(steps // 10, 1) == 0:
            log.info("encoder: step %d, loss %.4f", step + 1, loss.item())
    return encoder.eval().requires_grad_(False)
