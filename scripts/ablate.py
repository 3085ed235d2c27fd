"""`uniter ablate` as a script, for horovodrun and torchrun."""

import sys

from uniter.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
