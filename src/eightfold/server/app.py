"""The routes."""

import time
from array import array
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import eightfold
from eightfold.api.async_llm import EngineClient
from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.admission import EngineQuotas, Lanes
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, LazyList, Sender, error_response, json_response
from eightfold.server.metrics import Metrics
from eightfold.server.middleware import RequestGuard
from eightfold.server.openai import protocol
from eightfold.server.openai.chat import ChatWriter
from eightfold.server.openai.completions import CompletionWriter
from eightfold.server.openai.response import ConversionResponse, GenerationResponse, Writer
from eightfold.server.served_model import ServedModel

Result = TypeVar("Result")


def make_app(served: ServedModel, engine: EngineClient, metrics: Metrics) -> FastAPI:
    options, queue = served.options, EngineQuotas(served.options.max_num_queued_reqs)
    lanes, sender = Lanes(), Sender()
    app = FastAPI(openapi_url=None, root_path=options.root_path)
    app.add_middleware(RequestGuard, options=options)
    if options.allowed_origins:  # outside the guard, as a browser asks for leave without the key
        origins = options.allowed_origins
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (APIError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    async def prepare(request: Request, work: Callable[[bytes], Result]) -> Result:
        """Does all that grows with the request's body, away from the event loop."""
        with closing(request.scope["upload"]) as upload, queue.completions.hold(1):
            return await lanes.run(work, upload)

    async def answer(request: Request, kind: type[protocol.Generation], writer: type[Writer]) -> Response:
        def read(raw: bytes) -> Writer:
            body = kind.parse(raw)
            served.adapter(body)
            return writer(served, body)

        arrived = time.monotonic()
        return GenerationResponse(engine, queue, sender, await prepare(request, read), arrived)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, protocol.Completion, CompletionWriter)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, protocol.Chat, ChatWriter)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tokens, content = await prepare(request, partial(_tokenize, served))
        return ConversionResponse(queue, sender, tokens, content)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        tokens, content = await prepare(request, partial(_detokenize, served))
        return ConversionResponse(queue, sender, tokens, content)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(_cards(served).values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.adapter(protocol.Body(model=name))
        return json_response(_cards(served)[name or served.names[0]])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        engine.require_alive()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": eightfold.__version__})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plan")
    async def plan() -> Response:
        return json_response(served.engine.plan)

    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown route or method
        error = APIError(error.status_code, error.detail)
    return error_response(error)


def _cards(served: ServedModel) -> dict[str, Json]:
    common = {"object": "model", "created": served.created, "owned_by": "eightfold"}
    common["max_model_len"] = served.engine.context
    cards = {name: {"id": name, **common, "root": served.root, "parent": None} for name in served.names}
    for name, adapter in served.options.adapters.items():
        cards[name] = {"id": name, **common, "root": str(adapter.lora_path), "parent": served.names[0]}
    return cards


def _max_converted_tokens(served: ServedModel) -> int:
    return max(limits.MAX_CONVERTED_TOKENS, served.engine.context)


def _tokenize(served: ServedModel, raw: bytes) -> tuple[int, Json]:
    """Returns the count of tokens, and the reply."""
    body = protocol.Tokenize.parse(raw)
    served.adapter(body)
    if (body.prompt is None) == (not body.messages):
        raise APIError(400, "Give either prompt or messages.")
    text = served.render(body) if body.prompt is None else body.prompt
    special = body.add_special_tokens if "add_special_tokens" in body.model_fields_set else not body.messages
    most = _max_converted_tokens(served)
    found = served.tokenizer.encode_up_to(text, most, special)
    if found is None or len(found) > most:
        raise APIError(400, f"The text has over {most} tokens, the limit of /tokenize. Send it in parts.")
    tokens = array("i", found)
    names = map(served.tokenizer.backend.convert_ids_to_tokens, tokens)
    return len(tokens), {
        "count": len(tokens),
        "max_model_len": served.engine.context,
        "tokens": LazyList(tokens, batch=1024),
        "token_strs": LazyList(names) if body.return_token_strs else None,
    }


def _detokenize(served: ServedModel, raw: bytes) -> tuple[int, Json]:
    body = protocol.Detokenize.parse(raw)
    served.adapter(body)
    if len(body.tokens) > (most := _max_converted_tokens(served)):
        raise APIError(400, f"/detokenize takes {most} tokens at most. Send them in parts.", "tokens")
    served.require_known(body.tokens, "tokens")
    return len(body.tokens), {"prompt": served.tokenizer.decode(body.tokens)}
