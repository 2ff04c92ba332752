"""The rules that OpenAI's Chat Completions endpoint holds a conversation and its tools to."""

import json
import re

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def rules_broken_by(request):
    for tool in (tool["function"] for tool in request.get("tools", [])):
        schema = tool["parameters"]
        if not NAME.fullmatch(tool["name"]):
            yield f"{tool['name']} cannot name a tool"
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
            yield f"the schema of {tool['name']} is not a plain object"

    open_calls = []
    for message in request["messages"]:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if message["role"] != "user" and any(part["type"] == "image_url" for part in parts):
            yield "only a user's message can have an image"
        if message["role"] != "tool" and open_calls:
            yield "every call needs a result before the next message"
        if message["role"] == "tool" and message["tool_call_id"] not in open_calls:
            yield "a result answers no call"
        open_calls = [id for id in open_calls if id != message.get("tool_call_id")]
        for call in message.get("tool_calls", []):
            function = call["function"]
            if not NAME.fullmatch(function["name"]) or not isinstance(
                json.loads(function["arguments"]), dict
            ):
                yield "a call needs a plain name, and an object as its arguments"
            open_calls.append(call["id"])
    if open_calls:
        yield "every call needs a result"
