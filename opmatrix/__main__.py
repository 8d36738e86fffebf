import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a user's `json.py` would shadow the standard library's.
    if os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], "."):
        sys.path.append(sys.path.pop(0))

    from opmatrix.cli.main import main

    main()
