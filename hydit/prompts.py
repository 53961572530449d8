"""What a prompt can say beside its words: `(red:1.4)` weights some, and `<lora:name:0.8>` asks for a LoRA.

All other brackets are text. So is one after a backslash, and there two backslashes stand for one.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from hydit.errors import InputError, require_at_most
from hydit.messages import Message, warn

MAX_WEIGHT = 10.0
MAX_LORAS = 16

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_BRACKET = re.compile(r"(?<!\\)(\\*)([()<])")
_WEIGHT = re.compile(rf":\s*({_NUMBER})\s*$")
_RATIO = re.compile(r"[0-9]:[0-9]+$")  # As in 16:9 or 5:30.
_TAG = re.compile(r"(?<!\\)((?:\\\\)*)<lora:([^<>]{0,300})>", re.IGNORECASE)


class Span(NamedTuple):
    text: str
    weight: float


def spans(prompt: str) -> list[Span]:
    """Return the prompt's words, in runs of one weight. As in ComfyUI, the innermost weight counts."""
    texts = [""]
    weights: dict[int, float] = {}
    unweighted = [0]  # Indexes of `texts`, like the keys of `weights`.
    opened: list[int] = []
    start = 0
    for match in _BRACKET.finditer(prompt):
        backslashes, bracket = match.groups()
        texts[-1] += prompt[start : match.start()] + backslashes[: len(backslashes) // 2]
        start = match.end()
        is_text = len(backslashes) % 2 == 1 or bracket == "<" or (bracket == ")" and not opened)
        if is_text:
            texts[-1] += bracket
        elif bracket == "(":
            opened.append(len(texts))
            unweighted += [len(texts), len(texts) + 1]
            texts += [bracket, ""]
        else:
            first = opened.pop()
            stated = _WEIGHT.search(texts[-1])
            if stated and not _RATIO.search(texts[-1]):
                texts[first] = ""
                texts[-1] = texts[-1][: stated.start()]
                weight = _checked_weight(stated[1])
                while unweighted[-1] >= first:
                    weights[unweighted.pop()] = weight
            else:
                texts[-1] += bracket
            unweighted.append(len(texts))
            texts.append("")
    texts[-1] += prompt[start:]
    return _joined([Span(text, weights.get(index, 1.0)) for index, text in enumerate(texts)])


def _checked_weight(number: str) -> float:
    if abs(float(number)) > MAX_WEIGHT:
        raise InputError(
            "a word has the weight {number:.20}, and the limit is {max_weight:g}; lower it, or write a "
            "backslash before the bracket to keep it as text",
            number=number,
            max_weight=MAX_WEIGHT,
        )
    return float(number)


def _joined(parts: list[Span]) -> list[Span]:
    runs: list[Span] = []
    for text, weight in parts:
        if runs and runs[-1].weight == weight:
            runs[-1] = Span(runs[-1].text + text, weight)
        elif text:
            runs.append(Span(text, weight))
    return runs


def bare(prompt: str) -> str:
    """Return the prompt's words alone."""
    return "".join(span.text for span in spans(prompt))


def has_weights(prompt: str) -> bool:
    return any(span.weight != 1 for span in spans(prompt))


def token_weights(prompt: str, tokenize: Callable[[str], list[int]], length: int) -> list[float]:
    """Return a weight for each of the first `length` tokens of the bare prompt.

    The prompt is tokenized whole, so that a weight of 1 changes nothing. The encoder's own tokens have that weight.
    """
    whole = tokenize(bare(prompt))[:length]

    def tokens_of(start: str) -> int:
        pairs = zip(tokenize(start), whole, strict=False)
        return next((index for index, (one, other) in enumerate(pairs) if one != other), len(whole) - 1)

    weights = [1.0] * tokens_of("")
    text = ""
    for span in spans(prompt):
        text += span.text
        if span.text.isspace():  # A tokenizer drops these, and a prompt may have thousands.
            continue
        weights += [span.weight] * (tokens_of(text) - len(weights))
        if len(weights) >= len(whole) - 1:
            break
    return weights + [1.0] * (length - len(weights))


def warn_if_cut(name: str, prompt: str, count: int, limit: int) -> None:
    if count > limit:
        warn(
            "{name} reads only {limit} of the {count} tokens of {prompt!r}...",
            name=name,
            limit=limit,
            count=count,
            prompt=prompt[:30],
        )


def take_lora_tags(prompt: str) -> tuple[str, list[tuple[str, float]]]:
    """Return the prompt without its tags, and the name and the strength in each.

    Forge's tags may have two strengths, the text encoder's and then the DiT's.
    """
    loras: list[tuple[str, float]] = []
    while tag := _TAG.search(prompt):
        require_at_most(Message("the number of LoRA tags"), len(loras) + 1, MAX_LORAS, Message("give fewer"))
        parts = re.fullmatch(rf"\s*([^:/\\~\s][^:]*?)\s*(?::\s*({_NUMBER})\s*(?::\s*({_NUMBER})\s*)?)?", tag[2])
        if parts is None or ".." in re.split(r"[/\\]", parts[1]):
            raise InputError(
                "the prompt has the tag <lora:{tag:.80}>; write <lora:NAME:STRENGTH>, with a name or a path within a "
                "folder of LoRAs",
                tag=tag[2],
            )
        strength = float(parts[3] or parts[2] or 1)
        if parts[3] and float(parts[2]) != strength:
            warn(
                "{name} has one strength here, so its part for the text encoder takes {strength} too.",
                name=parts[1],
                strength=strength,
            )
        loras.append((parts[1], strength))
        before = prompt[: tag.end(1)].rstrip()
        after = prompt[tag.end() :].lstrip()
        prompt = f"{before} {after}".strip()
    return prompt, loras


def as_text(words: str) -> str:
    """Return a prompt that is read as exactly these words."""
    try:
        is_plain = bare(words) == words and not _TAG.search(words)
    except InputError:
        is_plain = False
    return words if is_plain else _BRACKET.sub(r"\1\1\\\2", words)


def unescaped_length(prompt: str) -> int:
    """Return its length without the backslashes that only escape, so that `as_text` makes no prompt too long."""
    return len(prompt) - sum((len(match[1]) + 1) // 2 for match in _BRACKET.finditer(prompt))
