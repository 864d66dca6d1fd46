"""From a URL to a plan: draft it, check its set-up, and infer its claims from the target's behaviour."""
