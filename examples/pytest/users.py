"""A user class of your own. It runs in the flood's process, so a test never imports this file."""

import hashlib
import hmac
import os

from injflood import runner


class SignedTools(runner.ToolsUser):
    def headers(self, identity: str) -> dict[str, str]:
        signature = hmac.new(os.environ["SIGNING_KEY"].encode(), identity.encode(), hashlib.sha256)
        return {"Authorization": f"Bearer {signature.hexdigest()}"}
