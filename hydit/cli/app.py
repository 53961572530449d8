"""Serve the web page and its HTTP API."""

import argparse
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydit.cli import options as shared
from hydit.cli import upstream
from hydit.components.rewriting import DEFAULT_REWRITER
from hydit.errors import InputError, require_range
from hydit.host.files import require_writable
from hydit.host.installation import SERVER_PACKAGES, require_extra
from hydit.request.fields import BY_COLUMN
from hydit.request.kinds import Lora
from hydit.request.request import Request
from hydit.server.caps import Caps

if TYPE_CHECKING:
    from hydit.server.customers import Credentials
    from hydit.workers.local import Workers

MAX_QUEUE = 256
LANGUAGES = ("en", "zh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    config_help = 'a TOML file of flags, with lines such as host = "0.0.0.0"; those given here override it'
    group.add_argument("--config", type=Path, metavar="FILE", help=config_help)
    parser.set_defaults(parser=parser)
    group.add_argument("--host", "--server_name", "--server-name", default="127.0.0.1", help="default: %(default)s")
    port_help = "0 takes any free one (default: %(default)s)"
    group.add_argument("--port", "--server_port", "--server-port", type=int, default=7860, help=port_help)
    auth_help = (
        "protect the page and every route; repeat it for customers with their own pictures and LoRAs "
        "(default: $HYDIT_AUTH, which other users cannot see in ps)"
    )
    group.add_argument("--auth", action="append", metavar="USER:PASSWORD", help=auth_help)
    monitor_help = "who may read every customer's /metrics, and nothing else"
    group.add_argument("--metrics-auth", metavar="USER:PASSWORD", help=monitor_help)
    open_help = "beyond loopback, go without a password; otherwise one is made and printed"
    group.add_argument("--no-auth", action="store_true", help=open_help)
    host_help = "a name by which clients reach the server, such as a proxy's; repeatable"
    group.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=host_help)
    origin_help = "a site whose pages may call the API, such as https://app.example.com; repeatable"
    group.add_argument("--allow-origin", action="append", default=[], metavar="ORIGIN", help=origin_help)
    for flag, default, what in (
        ("--max-steps", Caps.steps, "steps"),
        ("--max-size", Caps.side, "pixels on a side, as drawn and as returned,"),
        ("--max-images", Caps.images, "pictures"),
    ):
        cap_help = f"the most {what} that a request may ask for (default: {default or 'no cap'})"
        group.add_argument(flag, type=int, default=default, metavar="N", help=cap_help)
    group.add_argument("--lang", choices=LANGUAGES, default="en", help="the page's language (default: en)")
    queue_help = "requests of each customer that may wait (default: 16)"
    group.add_argument("--queue-size", type=int, default=16, metavar="N", help=queue_help)
    group.add_argument("--results-dir", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    group.add_argument("--open", action="store_true", help="show the page in a browser, once it is ready")
    group.add_argument("--no-page", action="store_true", help="serve the API alone, which needs no Gradio")
    group.add_argument("--no-save", action="store_true", help="keep no picture on disk")
    group.add_argument("--no-metadata", action="store_true", help="leave the settings out of the API's pictures")
    filter_help = "an image classifier, such as Falconsai/nsfw_image_detection; what it flags is held back"
    group.add_argument("--filter", metavar="ID|DIR", help=filter_help)
    label_help = "a label of that classifier to hold back; repeatable (default: all but normal, safe and the like)"
    group.add_argument("--filter-label", action="append", default=[], metavar="NAME", help=label_help)
    warm_help = "sizes to prepare before the server reports ready, as in 1024x1024 768x1280"
    group.add_argument("--warm-up", nargs="+", default=[], metavar="HEIGHTxWIDTH", help=warm_help)
    shared.add_workers(group)
    lora_help = "a LoRA for every picture; repeatable"
    group.add_argument("--lora-ckpt", action="append", default=[], metavar="PATH[:STRENGTH]", help=lora_help)
    group.add_argument("--enhance", action="store_true", help="let requests have their prompts rewritten")
    group.add_argument("--no-enhance", dest="enhance", action="store_false", help="the default")
    group.add_argument("--enhance-model", default=DEFAULT_REWRITER, metavar="ID|DIR", help="default: %(default)s")
    shared.add_pipeline(parser, with_shift=True)
    upstream.add_arguments(parser, for_app=True)


def _warm_up_request(text: str) -> Request:
    try:
        return Request("", size=BY_COLUMN["image_size"].option.kind.from_cell(text))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"--warm-up has {text[:40]!r}; give HEIGHTxWIDTH, such as 768x1280") from error


@contextmanager
def _workers(options: argparse.Namespace, warm_up_requests: list[Request]) -> Iterator["Workers"]:
    from hydit.server.work import warm_up
    from hydit.workers.cluster import cluster
    from hydit.workers.local import LocalWorker

    warming = partial(warm_up, warm_up_requests) if warm_up_requests else None
    if options.workers is None:
        yield LocalWorker(shared.load_pipeline(options), warming)
        return
    with cluster(options.ray_address, options.workers):
        from hydit.workers.pool import RayWorkerPool

        with closing(RayWorkerPool(options.workers, shared.pipeline_arguments(options), warming)) as pool:
            yield pool


def _check_model(options: argparse.Namespace, loras: list[Lora]) -> None:
    """Before it is loaded. Workers then find it downloaded."""
    from hydit.models.adapters import AdapterReader

    files = shared.model_files(options) if options.workers else shared.find_model(options)
    checkpoint = files.read_checkpoint()
    upstream.check_against(options, checkpoint.arch)
    AdapterReader(files, checkpoint).check(Request("", loras=loras))


def _origin(text: str) -> str:
    """Return it as browsers send it."""
    origin = re.fullmatch(r"(https?)://([\w.-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?", text.lower())
    if not origin:
        raise InputError(f"--allow-origin is {text[:80]!r}; name one site, as in https://app.example.com")
    return origin[0].removesuffix("/").removesuffix({"http": ":80", "https": ":443"}[origin[1]])


def _accounts(options: argparse.Namespace) -> tuple[list["Credentials"], "Credentials | None"]:
    """Return the customers', and that for the metrics."""
    from hydit.server.customers import Credentials, customer_names, require_distinct

    given = options.auth or ([os.environ["HYDIT_AUTH"]] if "HYDIT_AUTH" in os.environ else [])
    if options.no_auth and given:
        raise InputError("--no-auth contradicts --auth or $HYDIT_AUTH; drop one")
    accounts = list(dict.fromkeys(map(Credentials.parse, given)))
    customer_names(accounts)
    if options.metrics_auth is None:
        require_distinct(accounts)
        return accounts, None
    if not accounts:
        raise InputError("--metrics-auth protects nothing without --auth; give both")
    monitor = Credentials.parse(options.metrics_auth, "--metrics-auth")
    require_distinct([*accounts, monitor])
    return accounts, monitor


def run(options: argparse.Namespace) -> None:
    if options.config:
        options = with_file(options.parser, options.config, options.words[1:])
    for package in () if options.no_page else ("gradio", "polib"):
        require_extra(package, "the web page")
    caps = Caps(options.max_steps, options.max_size, options.max_images)
    origins = list(map(_origin, options.allow_origin))
    for package in SERVER_PACKAGES:
        require_extra(package, "the server")
    require_range("--queue-size", options.queue_size, 1, MAX_QUEUE)
    accounts, monitor = _accounts(options)
    if options.filter_label and not options.filter:
        raise InputError("--filter-label names a label of --filter's classifier; give that too")
    if options.open and options.no_page:
        raise InputError("--open shows the page, and --no-page serves none; drop one")
    for name in options.allow_host:
        if not re.fullmatch(r"(\*\.)?[\w.-]+", name):
            raise InputError(f"--allow-host is {name[:80]!r}; give a bare name, such as pictures.example.com")
    shared.require_workers(options)
    upstream.apply(options, uses_lang=True)
    shared.make_settings(options)
    loras = list(map(Lora.of, options.lora_ckpt))
    warm_up_requests = list(map(_warm_up_request, options.warm_up))
    results = None if options.no_save else options.results_dir
    if results:
        require_writable(results, "--results-dir")

    from hydit.server.access import is_loopback, listen
    from hydit.server.customers import Credentials
    from hydit.server.runner import Doors, Server, answering_meanwhile, serve

    with listen(options.host, options.port) as listener, ExitStack() as stack:
        if not accounts and not options.no_auth and not is_loopback(listener):
            accounts = [Credentials("hydit", secrets.token_urlsafe(12))]
            print(f"Others can reach {options.host}, so the user is hydit and the password {accounts[0].password}")
            print("Choose your own with --auth USER:PASSWORD, or go without with --no-auth.", flush=True)

        with answering_meanwhile(listener):
            from hydit.server.application import api_application
            from hydit.server.content_filter import ContentFilter
            from hydit.server.service import GenerationService

            content_filter = ContentFilter(options.filter, options.filter_label) if options.filter else None
            _check_model(options, loras)
            service = GenerationService(
                stack.enter_context(_workers(options, warm_up_requests)),
                results,
                options.queue_size,
                loras,
                rewriter=options.enhance_model if options.enhance else None,
                caps=caps,
                content_filter=content_filter,
                hides_settings=options.no_metadata,
                started_as=str(options.model_root) if shared.names_a_root(options) and not options.demo else "",
            )
            doors = Doors(accounts, monitor, [options.host, *options.allow_host], origins)
            if options.no_page:
                server = Server(service, api_application, doors)
            else:
                from hydit.web.cache import page_cache

                stack.enter_context(page_cache(is_in_memory=results is None))
                from hydit.web.page import page_application
                from hydit.web.translator import Translator

                make_app = partial(page_application, language=options.lang)
                server = Server(service, make_app, doors, Translator(options.lang).message)
        serve(server, service, listener, options.open)


def with_file(parser: argparse.ArgumentParser, path: Path, words: list[str]) -> argparse.Namespace:
    """Parse the file's flags and then `words`, which therefore override them."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f'cannot read {path} ({error}); give UTF-8 TOML, with lines such as host = "::1"') from error
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    stated: list[str] = []
    for key, value in table.items():
        flag = f"--{key.lower().replace('_', '-')}"
        if flag not in actions or flag == "--config" or isinstance(value, dict):
            raise InputError(f"{path} has {key!r:.80}, which is no flag of `{parser.prog}`; see its --help")
        if actions[flag].nargs == 0 and not isinstance(value, bool):
            raise InputError(f"{path} has {key} = {value!r:.80}; give true or false, with no quotes")
        stated += _words(flag, value, actions)
    options = parser.parse_args([*stated, *words])
    options.auth = parser.parse_args(words).auth or options.auth  # The file's customers would otherwise stay.
    return shared.expand_home(options)


def _words(flag: str, value: Any, actions: dict[str, argparse.Action]) -> Iterator[str]:
    values = value if isinstance(value, list) else [value]
    if actions[flag].nargs in (0, "?") and isinstance(value, bool):
        yield from {flag if value else flag.replace("--", "--no-")} & actions.keys()
    elif actions[flag].nargs:
        yield from (flag, *map(str, values)) if values else ()
    else:
        yield from (f"{flag}={one}" for one in values)
