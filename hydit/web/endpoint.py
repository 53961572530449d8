"""`/generate`, the one endpoint that gradio_client sees."""

from typing import Any

import gradio as gr

from hydit.errors import HyditError
from hydit.request import Request
from hydit.web.studio import Order, Studio


def add_endpoint(studio: Studio) -> None:
    async def generate(
        prompt: str,
        negative: str | None = None,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        sampler: str | None = None,
        seed: int = -1,
        images: int = 1,
        loras: list[str] | None = None,
        backend: str | None = None,
        preset: str | None = None,
        checkpoint: str | None = None,
    ) -> tuple[list[gr.FileData], list[dict[str, Any]]]:
        """Make pictures. Returns their files and their settings. A LoRA is given as NAME or NAME:STRENGTH."""
        try:
            usual = studio.model(checkpoint).defaults.sizes[0]
            request = Request(
                prompt,
                negative=negative,
                size=(usual[0] if height is None else height, usual[1] if width is None else width),
                steps=steps,
                guidance=guidance,
                sampler=sampler,
                seed=seed,
                images=images,
                loras=loras or (),
            )
            ticket = studio.submit(Order(request, backend, preset, checkpoint))
            async for _ in ticket.waiting():
                pass
            made = ticket.result()
        except HyditError as error:
            raise gr.Error(str(error), print_exception=False) from error
        files = [gr.FileData(path=str(one.path), orig_name=one.path.name).model_dump() for one in made]
        return files, [one.settings for one in made]

    gr.api(generate, api_name="generate")
