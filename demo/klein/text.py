"""The miniature's prompts and instructions, its tokenizer, and the training of its Qwen3."""

import json
import logging
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.captions import COLOURS, SHAPES, Scene, training_scenes, varied_caption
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
VOCABULARY = DESCRIBING_WORDS | {"edits": ["make the", "把", "变成"]}


class Caption(NamedTuple):
    said: Scene
    text: str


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
    described = [Caption(*varied_caption(scene, rng)) for scene in training_scenes() for _ in range(6)]
    return described + 8 * every_instruction() + 200 * [Caption(NOTHING, "")]


def train_tokenizer(captions: Sequence[Caption]) -> Any:
    """Each word is a token."""
    from tokenizers.pre_tokenizers import ByteLevel
    from tokenizers.trainers import BpeTrainer
    from transformers import Qwen2Tokenizer

    learner = Qwen2Tokenizer().backend_tokenizer
    english = [caption.text for caption in captions if caption.text.isascii()]
    chinese = [phrase for phrases in VOCABULARY.values() for phrase in phrases if not phrase.isascii()]
    trainer = BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    learner.train_from_iterator([*english, *chinese, "user", "assistant", "\n\n", "，", "。"], trainer)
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


def train_encoder(tokenizer: Any, captions: Sequence[Caption], steps: int) -> Any:
    """It learns to make what a prompt says readable from each token of its padding."""
    encoder = new_encoder(tokenizer)
    ids = tokenize(tokenizer, [caption.text for caption in captions])
    labels = torch.tensor([caption.said for caption in captions]) + 1
    classes = len(COLOURS) + 1
    head = torch.nn.Linear(len(HIDDEN_LAYERS) * encoder.config.hidden_size, classes * labels.shape[1])
    parameters = [*encoder.parameters(), *head.parameters()]
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.98), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        rows = torch.randint(len(captions), (32,))
        logits = head(encode(encoder, ids[rows])[:, PROMPT_LENGTH:]).unflatten(-1, (classes, -1)).transpose(1, 2)
        loss = F.cross_entropy(logits, labels[rows, None].expand(-1, SAMPLED_PADDING, -1))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        rates.step()
        if (step + 1) % max(steps // 10, 1) == 0:
            log.info("encoder: step %d, loss %.4f", step + 1, loss.item())
    return encoder.eval().requires_grad_(False)
