"""Finds all that would stop a server from starting, for `serve --check` and for a start that is refused."""

import ssl
from typing import TYPE_CHECKING

from eightfold.config.engine_options import EngineOptions
from eightfold.errors import Blockers, EightfoldError, one_line
from eightfold.server.connections import listen
from eightfold.server.options import ServerOptions

if TYPE_CHECKING:
    from eightfold.engine.startup.preflight import Preview


def check_settings(engine: EngineOptions, options: ServerOptions, blockers: Blockers) -> None:
    """The checks that need no model, and so need not wait for one."""
    if engine.node_rank > 0:  # it takes no requests
        return
    if options.adapters and not engine.enable_lora:
        blockers.add("flags", EightfoldError("--lora-modules needs --enable-lora."))
    blockers.attempt("flags", options.names_of, engine.model)
    blockers.attempt("flags", _check_certificate, options)
    blockers.attempt("parsers", _check_parser_pair, options)
    if options.chat_template and not engine.skip_tokenizer_init:
        blockers.attempt("flags", _check_template, options.chat_template)


def check_port(engine: EngineOptions, options: ServerOptions, blockers: Blockers) -> None:
    if engine.node_rank == 0 and (listener := blockers.attempt("port", listen, options)):
        listener.close()


def check_model(
    engine: EngineOptions, options: ServerOptions, blockers: Blockers, gpu: str | None = None
) -> "Preview":
    """The checks that need the model's config and tokenizer. `gpu` names a card that need not be here."""
    from eightfold.dispatch.hardware.cards import absent_device, find_device
    from eightfold.engine.startup.preflight import find_blockers
    from eightfold.server.model_formats import choose_formats
    from eightfold.text.model_facts import ModelFacts

    if gpu:
        device = blockers.attempt("device", absent_device, gpu, engine.arch)
    else:
        device = blockers.attempt("device", find_device, engine.first_device, engine.arch)
    # Without the device, a large GPU stands in, so that the model's own blockers are still found.
    preview = find_blockers(engine, device or absent_device("b200"), blockers, check_fit=device is not None)
    spec, tokenizer, _ = preview
    if spec and tokenizer and "parsers" not in blockers:
        facts = ModelFacts(spec.config.vocabulary, spec.config.longest_context, spec.eos_ids, tokenizer)
        blockers.attempt("parsers", choose_formats, options, facts)
    for name, adapter in options.adapters.items():
        try:
            _check_adapter(str(adapter.lora_path), engine.max_lora_rank)
        except EightfoldError as error:
            blockers.add("adapters", EightfoldError(f"LoRA adapter {name!r}: {error}"))
    return preview


def _check_certificate(options: ServerOptions) -> None:
    try:
        if options.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
    except OSError as error:
        raise EightfoldError(f"Cannot use --ssl-certfile and --ssl-keyfile: {one_line(error)}") from error


def _check_parser_pair(options: ServerOptions) -> None:
    """`choose_formats` also refuses these, but only once the model has loaded."""
    parsers = (options.tool_call_parser, options.reasoning_parser)
    named = {parser for parser in parsers if parser not in (None, "auto")}
    harmony = {"openai", "openai_gptoss"}
    if named & harmony and named - harmony:  # gpt-oss's parser, paired with another model's
        raise EightfoldError("--tool-call-parser openai and --reasoning-parser openai_gptoss go together.")


def _check_template(template: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise EightfoldError(f"In line {error.lineno} of the chat template: {error.message}") from error


def _check_adapter(path: str, max_lora_rank: int) -> None:
    """By its config alone. Its tensors are checked as it loads."""
    from eightfold.checkpoint.adapter import AdapterConfigFiles, read_adapter_config

    rank = read_adapter_config(AdapterConfigFiles(path)).rank("")
    if rank > max_lora_rank:
        raise EightfoldError(f"Its rank is {rank}, so it needs --max-lora-rank {rank}.")
