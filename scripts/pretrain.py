"""`uniter pretrain` as a script, for horovodrun and torchrun."""

import sys

from uniter.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
