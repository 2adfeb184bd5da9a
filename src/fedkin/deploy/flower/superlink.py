"""Flower's SuperLink, as a process that ends when its parent does, even after kill -9."""

import os
import sys
import threading

from flwr.superlink.cli import flower_superlink


def _end_with_the_parent() -> None:
    sys.stdin.buffer.read()  # the parent holds the other end
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    flower_superlink()
