"""--enhance, with a real chat model from the hub."""

import gc

from support import QUICK_FLAGS, hydit

from hydit.pictures import read_settings


def test_rewriting_shows_and_records_the_prompt_and_frees_the_model(tiny_root, capsys, cudnn_for_single_queries):
    flags = ("--prompt", "a cat", "--enhance", "--enhance-model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert hydit("sample", "--model-root", tiny_root, *QUICK_FLAGS, *flags) == 0
    request = read_settings("results/0.png")["request"]
    assert request["original_prompt"] == "a cat"
    assert "cat" in request["prompt"]
    assert len(request["prompt"]) > 20
    assert f"Rewritten prompt: {request['prompt']}" in capsys.readouterr().err
    assert cudnn_for_single_queries == {False}
    assert not [thing for thing in gc.get_objects() if type(thing).__name__ == "LlamaForCausalLM"]
