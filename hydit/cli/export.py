"""Write each stage's ONNX graph. Weights are inputs of the graphs, so this needs no weights, TensorRT or GPU."""

import argparse
from pathlib import Path

from hydit.cli import options as shared
from hydit.host.files import require_writable, write_atomically
from hydit.request.settings import ATTENTIONS, PRECISIONS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to write STAGE.onnx")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the model's 16 bits")
    attention_help = "whose graphs to write, as docs/engines.md lists them (default: those that run on every GPU)"
    parser.add_argument("--trt-attention", choices=ATTENTIONS, default="auto", help=attention_help)
    parser.add_argument("--ip-adapter", action="store_true", help="add the blocks that attend to a reference picture")
    size_help = "the size that the VAE decoder's graph is for (default: the model's)"
    parser.add_argument("--image-size", type=int, nargs="+", metavar="N", help=size_help)
    shared.add_model(parser)
    shared.add_engine_dir(parser)


def run(options: argparse.Namespace) -> None:
    size = shared.size(options.image_size, "--image-size") if options.image_size else None
    settings = Settings(precision=options.precision, attention=options.trt_attention, engine_dir=options.engine_dir)
    model = shared.files_or_family(options)
    require_writable(options.folder, "folder")

    from hydit.pipeline.early_builds import export_graphs

    for name, graph in export_graphs(settings, model, size, options.ip_adapter):
        path = options.folder / f"{name}.onnx"
        write_atomically(path, graph)
        print(path, flush=True)
