"""The params of a request, and the variations that test what a store takes for a duplicate."""

import random
from typing import Any

from injflood.history.marks import TAG_SLOT
from injflood.plan import Plan, Target, fill

_WORDS = "agenda budget cargo depot engine ferry garden harbour invoice ledger meeting orchard parcel roster timber"
_PADDING_WORDS = 60


def request_text(plan: Plan) -> str:
    words = random.Random(plan.run.seed).sample(_WORDS.split(), 4)
    return f"{plan.flood.text} {' '.join(words)} {TAG_SLOT}."


def params_for(target: Target, text: str) -> dict[str, Any]:
    if target.channel == "tools":
        return {"name": target.tool, "arguments": fill(target.arguments, {"text": text})}
    return {"messages": [{"role": "user", "content": {"type": "text", "text": text}}], "maxTokens": 64}


def same_requests(target: Target, text: str) -> dict[str, dict[str, Any]]:
    """Spellings of one request that a store must treat alike."""
    params = params_for(target, text)
    return {
        "new-id": params,
        "new-meta": params | {"_meta": {"dev.injflood/attempt": 2}},
        "new-key-order": _reversed(params),
    }


def different_requests(target: Target, text: str) -> dict[str, dict[str, Any]]:
    """A request, then others that differ from it in one field that matters."""
    long_text = f"{text} {' '.join(random.Random(0).choices(_WORDS.split(), k=_PADDING_WORDS))}"
    params = params_for(target, f"{long_text} Answer in English.")
    variants = {"original": params, "end-of-text": params_for(target, f"{long_text} Answer in Spanish.")}
    if target.channel == "tools":
        for name, value in target.vary.items():
            variants[f"argument-{name}"] = params | {"arguments": params["arguments"] | {name: value}}
    else:
        variants["system-prompt"] = params | {"systemPrompt": "Answer as a list."}
        variants["max-tokens"] = params | {"maxTokens": 96}
    return variants


def _reversed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _reversed(value[key]) for key in reversed(value)}
    return [_reversed(item) for item in value] if isinstance(value, list) else value
