"""Serve the web page and its HTTP API."""

import argparse
import os
from pathlib import Path

from hydit.cli import options as shared
from hydit.errors import require_range
from hydit.host.extras import require_extra
from hydit.host.files import require_writable
from hydit.web.strings import LANGUAGES

MAX_QUEUE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    group.add_argument("--host", "--server_name", "--server-name", default="127.0.0.1", help="default: %(default)s")
    port_help = "0 takes any free one (default: %(default)s)"
    group.add_argument("--port", "--server_port", "--server-port", type=int, default=7860, help=port_help)
    auth_help = "protect the page and every route (default: $HYDIT_AUTH, which other users cannot see in ps)"
    group.add_argument("--auth", default=os.environ.get("HYDIT_AUTH"), metavar="USER:PASSWORD", help=auth_help)
    group.add_argument("--lang", choices=LANGUAGES, default="en", help="the page's language (default: en)")
    group.add_argument("--queue-size", type=int, default=16, metavar="N", help="requests that may wait (default: 16)")
    group.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    group.add_argument("--no-enhance", action="store_true", help="upstream's flag; the page never rewrites a prompt")
    shared.add_model(parser)
    shared.add_runtime(parser)
    shared.add_schedule(parser)


def run(options: argparse.Namespace) -> None:
    require_extra("gradio", "the web page")
    require_range("--queue-size", options.queue_size, 1, MAX_QUEUE)
    require_writable(options.results_dir, "--results-dir")

    from hydit.server.auth import Credentials
    from hydit.server.listener import listen

    credentials = None if options.auth is None else Credentials.parse(options.auth)
    with listen(options.host, options.port, protected=credentials is not None) as listener:
        from hydit.server.service import GenerationService
        from hydit.web.application import serve

        service = GenerationService(shared.load_pipeline(options), options.results_dir, options.queue_size)
        serve(service, listener, options.lang, credentials)
