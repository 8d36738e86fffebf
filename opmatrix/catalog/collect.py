"""The child process that reads the installed torch, and replies with a catalog or with an error's text."""

import os
import sys

import msgspec

from opmatrix.core.children import claim_stdout
from opmatrix.core.errors import OpmatrixError
from opmatrix.core.messages import brief
from opmatrix.core.records import Catalog


def main() -> None:
    replies = claim_stdout()
    imports, opinfos = msgspec.json.decode(sys.stdin.buffer.read())
    reply: Catalog | str
    try:
        from opmatrix.catalog.describe import describe_torch

        reply = describe_torch(imports, opinfos)
    except OpmatrixError as error:
        reply = str(error)
    except Exception as error:
        reply = (
            f"torch or its OpInfos failed to import: {brief(error)}. "
            "Reinstall torch, with expecttest and a numpy that suits it, or use `--snapshot VERSION`."
        )
    replies.write(msgspec.json.encode(reply))
    replies.flush()
    os._exit(0)  # tearing torch down takes most of a second
