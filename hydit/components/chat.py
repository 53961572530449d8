"""Tokenizing a user's text within a chat template, so that it stays text even where it spells a control token."""

import re
from collections.abc import Sequence
from typing import Any

PLACEHOLDER = "\0"
"""It stands in a template where the user's text goes."""
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{{ turn.content if turn.content is string else turn.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
"""What Qwen3's own gives for plain turns."""
_UNMARKED = re.compile(r"<\|\w+\|>|</?(think|tool_call|tool_response)>")  # Qwen's, which are not marked as special.


def render_chat(tokenizer: Any, earlier_turns: Sequence[dict[str, str]] = (), **options: Any) -> str:
    """Return the template of a chat that ends with a turn of the user's, and waits for the answer."""
    turns = [*earlier_turns, {"role": "user", "content": PLACEHOLDER}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, **options)


def tokenize_in_template(tokenizer: Any, template: str, text: str) -> list[int]:
    """Return the ids of `template` with `text` in the place of its PLACEHOLDER."""

    def ids(part: str) -> list[int]:
        return tokenizer(part, add_special_tokens=False, verbose=False).input_ids

    added = tokenizer.added_tokens_decoder.values()
    controls = [token.content for token in added if token.special or _UNMARKED.fullmatch(token.content)]
    before, _, after = template.partition(PLACEHOLDER)
    if not any(control in text for control in controls):
        return ids(before + text + after)

    # A tokenizer cuts at each control token first, so the text joins the template's words up to the nearest ones.
    start = max((before.rindex(control) + len(control) for control in controls if control in before), default=0)
    end = min((after.index(control) for control in controls if control in after), default=len(after))
    words = _without_added_tokens(tokenizer).encode(before[start:] + text + after[:end]).ids
    return ids(before[:start]) + words + ids(after[end:])


def _without_added_tokens(tokenizer: Any) -> Any:
    from tokenizers import Tokenizer

    backend = tokenizer.backend_tokenizer
    plain = Tokenizer(backend.model)
    plain.normalizer = backend.normalizer
    plain.pre_tokenizer = backend.pre_tokenizer
    return plain
