"""The `tokenmill` command."""

import os
import sys

from tokenmill import _native


def main() -> None:
    # Where NVIDIA's wheels would have put their libraries.
    os.environ.setdefault("TOKENMILL_PYTHON_PATH", os.pathsep.join(sys.path))
    sys.exit(_native.main(["tokenmill", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
