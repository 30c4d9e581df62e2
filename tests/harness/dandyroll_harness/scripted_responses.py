"""The scripted backend's Responses API. It reads two entries of a request's `script`:

- `output`: the items, as [type, tokens] pairs. The last takes the tokens that are left. The default is one message.
- `harmony`: answer as gpt-oss does, with messages that hold no token ids.
"""

import msgspec

encode = msgspec.json.encode
_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_DELTAS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def word(token):
    return f" w{token}"


def render(response_id, body, steps, temperature):
    """A stream's events, or a whole reply in a list of one."""
    script, streamed = body.get("script", {}), bool(body.get("stream"))
    parts = _split(steps, script.get("output", [["message", 0]]))

    def logprobs(some):
        if "message.output_text.logprobs" not in (body.get("include") or ()):
            return None
        count = body.get("top_logprobs") or 0
        return [_entry(*step[0]) | {"top_logprobs": [_entry(*top) for top in step[:count]]} for step in some]

    # A whole reply has every token's log-probability on its text; a stream, only the text's own.
    items = [_item(index, kind, own, logprobs(own if streamed else steps)) for index, (kind, own) in enumerate(parts)]
    reasoning = sum(len(own) for kind, own in parts if kind == "reasoning")
    usage = {"input_tokens": 100, "output_tokens": len(steps), "total_tokens": 100 + len(steps)}
    head = {"id": response_id, "object": "response", "created_at": 1798868575, "model": body.get("model")}
    head |= {"temperature": temperature, "top_p": 1.0, "top_logprobs": body.get("top_logprobs")}
    head |= {"previous_response_id": body.get("previous_response_id"), "input_messages": None, "output_messages": None}
    response = head | {"status": "completed", "output": items}
    response["usage"] = usage | {"output_tokens_details": {"reasoning_tokens": reasoning}}
    if body.get("enable_response_messages"):
        for name, tokens in (("input", range(100, 200)), ("output", [step[0][0] for step in steps])):
            text = "".join(map(word, tokens))
            raw = {"message": text, "tokens": list(tokens), "type": "raw_message_tokens"}
            harmony = {"role": "assistant", "content": [{"type": "text", "text": text}]}
            response[f"{name}_messages"] = [harmony if script.get("harmony") else raw]
    if not streamed:
        return [encode(response)]

    begun = {"response": head | {"status": "in_progress", "output": []}}
    events = [("created", begun), ("in_progress", begun)]
    for index, (kind, own) in enumerate(parts):
        where = {"output_index": index, "item_id": items[index]["id"], "content_index": 0}
        events.append(("output_item.added", {"output_index": index, "item": _item(index, kind, [], None)}))
        for step in own:
            seen = {"logprobs": logprobs([step]) or []} if kind == "message" else {}
            events.append((f"{_DELTAS[kind]}.delta", where | {"delta": word(step[0][0])} | seen))
        events.append(("output_item.done", {"output_index": index, "item": items[index]}))
    events.append(("completed", {"response": response}))
    return [
        b"event: response.%b\ndata: %b\n\n"
        % (name.encode(), encode({"type": f"response.{name}", "sequence_number": number} | fields))
        for number, (name, fields) in enumerate(events)
    ]


def _split(steps, output):
    parts, start = [], 0
    for kind, count in output[:-1]:
        parts.append((kind, steps[start : start + count]))
        start += count
    return [*parts, (output[-1][0], steps[start:])]


def _entry(token, logprob):
    return {"token": word(token), "logprob": logprob, "bytes": list(word(token).encode())}


def _item(index, kind, steps, logprobs):
    item, text = {"id": f"item_{index}", "type": kind}, "".join(word(step[0][0]) for step in steps)
    if kind == "message":
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return item | {"role": "assistant", "status": "completed", "content": [part]}
    if kind == "reasoning":
        return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
    return item | {"call_id": f"call_{index}", "name": "tool", _TEXT_FIELDS[kind]: text}
