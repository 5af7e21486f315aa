"""`/tokenize` and `/detokenize`."""

from array import array
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.json_reply import Json, LazyList
from eightfold.server.protocol import DetokenizeBody, TokenizeBody
from eightfold.server.request import read_conversation
from eightfold.server.response import ServerState
from eightfold.server.served_model import ServedModel
from eightfold.text.chat import Conversation
from eightfold.text.prepare import prepare
from eightfold.text.tokenizer import TextTooLongError


class TokenizerResult(NamedTuple):
    token_count: int
    content: Json


def tokenize(model: ServedModel, body: TokenizeBody) -> TokenizerResult:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Give either prompt or messages.")
    source = read_conversation(model, body) if body.prompt is None else body.prompt
    tokens = array("i", read_tokens(model, source, "/tokenize", body.add_special_tokens))
    token_strs = map(model.facts.require_tokenizer().backend.convert_ids_to_tokens, tokens)
    content = {
        "count": len(tokens),
        "max_model_len": model.facts.context,
        "tokens": LazyList(tokens, batch=1024),
        "token_strs": LazyList(token_strs) if body.return_token_strs else None,
    }
    return TokenizerResult(len(tokens), content)


def read_tokens(
    model: ServedModel, source: str | Conversation, route: str, add_special_tokens: bool | None = None
) -> list[int]:
    """For a route that does not generate, so the tokens may be more than the context holds."""
    max_tokens = _max_tokens(model)
    too_long = f"The text has over {max_tokens} tokens, the limit of {route}. Send it in parts."
    try:
        prompt = prepare(
            model.facts,
            source,
            add_special_tokens=add_special_tokens,
            max_tokens=max_tokens,
            allow_empty=True,
        )
    except TextTooLongError:
        raise RequestError(too_long) from None
    if len(prompt.token_ids) > max_tokens:
        raise RequestError(too_long)
    return prompt.token_ids


def detokenize(model: ServedModel, body: DetokenizeBody) -> TokenizerResult:
    max_tokens = _max_tokens(model)
    if len(body.tokens) > max_tokens:
        raise RequestError(f"/detokenize takes {max_tokens} tokens at most. Send them in parts.", "tokens")
    model.facts.check_token_ids(body.tokens, "tokens")
    text = model.facts.require_tokenizer().decode(body.tokens)
    return TokenizerResult(len(body.tokens), {"prompt": text})


def _max_tokens(model: ServedModel) -> int:
    return max(limits.MAX_TOKENIZER_TOKENS, model.facts.context)


class TokenizerResponse(Response):
    """Its tokens count against the quota of queued prompt tokens until they are sent."""

    def __init__(self, state: ServerState, result: TokenizerResult) -> None:
        super().__init__()
        self._state = state
        self._result = result

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._state.quotas.prompt_tokens.hold(self._result.token_count):
            await self._state.sender.send_json(self._result.content, scope, receive, send)
