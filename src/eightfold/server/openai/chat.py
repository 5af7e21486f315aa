"""`/v1/chat/completions`."""

import uuid
from dataclasses import dataclass

from eightfold.api.messages import Delta
from eightfold.engine.logprobs import Position, Score
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, lazy_if_long
from eightfold.server.openai.protocol import Chat, Function, Tool
from eightfold.server.openai.response import Writer, finite
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar import Grammar, content_rule
from eightfold.text.parsers import MARKERS, THINK_END, THINK_START, HermesParser, ReasoningParser


@dataclass
class _Reading:
    """How far one choice has been parsed."""

    thought: ReasoningParser | None
    calls: HermesParser | None
    call_count: int = 0


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: Chat

    def __init__(self, served: ServedModel, body: Chat) -> None:
        super().__init__(served, body)
        if body.top_logprobs and not body.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        functions, must_call = self._callable(body)
        prompt, parser = served.render(body), served.options.reasoning_parser
        begun, over = (prompt.rstrip().endswith(marker) for marker in (THINK_START, THINK_END))

        grammar = Grammar(served.special_rule)
        if (rule := content_rule(body)) and not must_call:
            grammar.allow_content(rule)
        if functions and (must_call or rule):
            grammar.allow_calls(
                functions, body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            )
        if parser and not over:
            grammar.allow_thought(begun)
        text = grammar.text()
        # R1 always thinks first, and may leave out the opening tag. A grammar would make it write one.
        begun |= parser == "deepseek_r1" and not (over or text or body.continue_final_message)
        self._readings = [
            _Reading(ReasoningParser(begun) if parser else None, HermesParser() if functions else None)
            for _ in range(body.n)
        ]

        tokenizer = served.tokenizer
        hidden = any(tokenizer.added_ids.get(marker) in tokenizer.special_ids for marker in MARKERS)
        self.submission = served.submission(
            body,
            [served.encode(body, prompt, body.add_special_tokens)],
            text,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            skip_special_tokens=False if hidden and (parser or functions) else body.skip_special_tokens,
        )
        last = body.messages[-1]
        repeats = body.echo and last["role"] == "assistant" and isinstance(last.get("content"), str)
        self._echo = last["content"] if repeats else ""

    def _callable(self, body: Chat) -> tuple[list[Function], bool]:
        """The functions that the model may call, and whether it must."""
        choice, functions = body.tool_choice, [tool.function for tool in body.functions]
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if choice not in ("none", "auto") and not functions:
            raise APIError(400, "tool_choice asks for a function that is not in tools.", "tool_choice")
        if choice == "auto" and functions and not self.served.options.enable_auto_tool_choice:
            flags = "--enable-auto-tool-choice and --tool-call-parser"
            raise APIError(400, f'tool_choice "auto" needs a server started with {flags}.', "tool_choice")
        return [] if choice == "none" else functions, choice not in ("none", "auto")

    def preamble(self, first: Delta) -> Json:
        return self.about_prompt(first)

    def choices(self, delta: Delta) -> list[Json]:
        said, reason = self._parse(delta), delta.finish_reason
        # As at OpenAI, the call of a named function ends with "stop".
        if reason == "stop" and self._readings[delta.choice].call_count:
            reason = "stop" if isinstance(self.body.tool_choice, Tool) else "tool_calls"
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": None}
        rest: Json = {"finish_reason": reason, "stop_reason": delta.stop_reason}
        if delta.logprobs:
            positions = map(self._position, delta.token_ids, delta.logprobs)
            rest["logprobs"] = {"content": lazy_if_long(positions, len(delta.token_ids))}
        if self.body.return_token_ids:
            rest["token_ids"] = lazy_if_long(delta.token_ids, len(delta.token_ids))
        if not self.body.stream:
            content = None if said else ""
            return [choice | {"message": {"role": "assistant", "content": content} | said} | rest]
        opening = [choice | {"delta": {"role": "assistant", "content": ""}}] if delta.start else []
        return [*opening, choice | {"delta": said} | rest]

    def _parse(self, delta: Delta) -> Json:
        reading, last, content = self._readings[delta.choice], delta.finish_reason is not None, delta.text
        said: Json = {}
        if reading.thought:
            thought, content = reading.thought.feed(content, last)
            if thought and self.body.include_reasoning:  # clients know it by one name or the other
                said["reasoning"] = said["reasoning_content"] = thought
        if reading.calls:
            content, calls = reading.calls.feed(content, last)
            for call in calls if self.body.parallel_tool_calls else calls[: 1 - reading.call_count]:
                entry = {
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": call._asdict(),
                }
                index = {"index": reading.call_count} if self.body.stream else {}
                said.setdefault("tool_calls", []).append(index | entry)
                reading.call_count += 1
        if content := (self._echo if delta.start else "") + content:
            said["content"] = content
        return said

    def _position(self, token: int, found: Position) -> Json:
        likeliest = sorted(found.items(), key=lambda item: item[1].rank)[: self.submission.params.logprobs]
        return self._scored(token, found[token]) | {"top_logprobs": [self._scored(*top) for top in likeliest]}

    def _scored(self, token: int, score: Score) -> Json:
        data = list(self.served.token_bytes(token))
        return {"token": self.token_text(token), "logprob": finite(score), "bytes": data}
