"""Shows one file through FUSE with a delay on every read, as Lustre or NFS would. It needs root."""

import os
import struct
import subprocess
import threading
import time
from pathlib import Path
from typing import Self

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
ROOT, FILE = 1, 2
ENOSYS, DIRECT_IO, MAX_PAGES = 38, 1, 1 << 22
THREADS, HOUR = 16, 3600


class SlowFile:
    """Nothing is cached, so each read by a runtime is a request. A request holds at most 1 MiB, as on NFS."""

    def __init__(self, source: Path, folder: Path, delay: float) -> None:
        self.source, self.folder, self.delay = source.open("rb"), folder, delay
        self.path = folder / source.name
        self.device = os.open("/dev/fuse", os.O_RDWR)
        self.reads: list[int] = []

    def __enter__(self) -> Self:
        options = f"ro,fd={self.device},rootmode=40000,user_id=0,group_id=0,allow_other"
        command = ["mount", "-i", "-n", "-t", "fuse", "-o", options, "slow", str(self.folder)]
        subprocess.run(command, pass_fds=[self.device], check=True)
        self.threads = [threading.Thread(target=self.serve, daemon=True) for _ in range(THREADS)]
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run(["umount", "-n", "-f", "-l", self.folder], check=True)
        for thread in self.threads:
            thread.join()
        os.close(self.device)
        self.source.close()

    def attributes(self, node: int) -> bytes:
        size, mode = (os.fstat(self.source.fileno()).st_size, 0o100755) if node == FILE else (0, 0o40755)
        return struct.pack("6Q10I", node, size, size // 512, 1, 1, 1, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)

    def answer(self, code: int, node: int, body: bytes) -> bytes | None:
        if code == READ:
            _, offset, size = struct.unpack_from("QQI", body)
            self.reads.append(size)
            time.sleep(self.delay)
            return os.pread(self.source.fileno(), size, offset)
        return {
            INIT: struct.pack("4I2H2IH34x", 7, 31, 0, MAX_PAGES, 64, 64, 4096, 1, 256),
            LOOKUP: struct.pack("4Q8x", FILE, 0, HOUR, HOUR) + self.attributes(FILE),
            GETATTR: struct.pack("Q8x", HOUR) + self.attributes(node),
            OPEN: struct.pack("8xI4x", DIRECT_IO),
        }.get(code)

    def serve(self) -> None:
        try:
            while request := os.read(self.device, 1 << 14):
                code, unique, node = struct.unpack_from("4xIQQ", request)
                if code not in (FORGET, BATCH_FORGET, INTERRUPT):
                    body = self.answer(code, node, request[40:])
                    header = struct.pack("IiQ", 16 + len(body or b""), -ENOSYS if body is None else 0, unique)
                    os.writev(self.device, [header, body or b""])
        except OSError:
            # The file system was unmounted.
            return
