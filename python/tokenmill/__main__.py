"""The `tokenmill` command."""

import sys

from tokenmill import _native
from tokenmill._run import point_to_wheels


def main() -> None:
    point_to_wheels()
    sys.exit(_native.main(["tokenmill", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
