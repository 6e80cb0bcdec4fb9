"""The program that ``sl.spawn`` runs. It reads its settings from standard input and answers with its address."""

import json
import mmap
import os
import sys
import threading
import time


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with, args=(settings["owner"],), daemon=True).start()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nobody reads the pipe after the address, so a library that printed to it would block.
    sys.path[:] = settings["path"]

    import torch

    from splitlab.link.server import Server

    torch.set_num_threads(settings["threads"])
    shared = mmap.mmap(settings["shared"][0], 0) if settings["shared"] else None
    server = Server("127.0.0.1:*", settings["key"], torch.device(settings["device"]), shared=shared, owned=True)
    print(server.address, file=answer, flush=True)
    server.serve()


def _end_with(owner: int) -> None:
    """Exit when the owner does, however it ends."""
    if os.name == "posix":
        # An orphan gets a new parent. The pipe would stay open for as long as any fork of the owner lived.
        while os.getppid() == owner:
            time.sleep(0.1)
    else:
        os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
