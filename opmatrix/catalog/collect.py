"""The child process that reads the installed torch, and replies with a catalog or with the text of an error."""

import os
import sys

import msgspec

from opmatrix.catalog.fingerprint import files_fingerprint
from opmatrix.catalog.load import Collected
from opmatrix.model.messages import brief
from opmatrix.system.children import claim_stdout
from opmatrix.system.errors import OpmatrixError


def main() -> None:
    replies = claim_stdout()
    imports, opinfos = msgspec.json.decode(sys.stdin.buffer.read())
    reply: Collected | str
    try:
        from opmatrix.catalog.describe import describe_torch

        catalog = describe_torch(imports, opinfos)
        files = _library_files() if imports or opinfos else []
        reply = Collected(catalog, files, files_fingerprint(files))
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


def _library_files() -> list[bytes]:
    """The files of the loaded modules outside Python, torch and opmatrix, and the custom operators' libraries."""
    covered = {"torch", "opmatrix", *sys.stdlib_module_names}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in covered]
    files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    files += sys.modules["torch"].ops.loaded_libraries
    return sorted({os.fsencode(os.path.abspath(file)) for file in files if isinstance(file, str)})
