"""What the GPU tests share. `run` beside this file starts them."""

import os
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

GPURUN = os.environ["GPURUN"]
IMAGE = os.environ["GPURUN_GPU_IMAGE"]
NVCC = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
PROGRAMS = Path(__file__).resolve().parent / "programs"


def run(argv, env=None, check=True, timeout=180):
    """Runs a command with `env` added to the environment. With `check`, a failure shows all that it printed."""
    argv = [str(word) for word in argv]
    result = subprocess.run(
        argv,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
    )
    if check and result.returncode != 0:
        output = (result.stdout + result.stderr)[-4000:]
        raise AssertionError(f"{shlex.join(argv)} ended with status {result.returncode}\n{output}")
    return result


def gpurun(*arguments, **options):
    return run([GPURUN, *arguments], **options)


class GpuTest(unittest.TestCase):
    """Each test starts in a fresh folder, `self.work`."""

    def setUp(self):
        self.assertNotEqual(os.geteuid(), 0, "the tests must run unprivileged")
        self.work = Path(tempfile.mkdtemp(prefix="gpurun-gpu."))
        self.addCleanup(shutil.rmtree, self.work, ignore_errors=True)
        self.addCleanup(os.chdir, "/")
        os.chdir(self.work)

    def program(self, name):
        """Copies one of `programs/` to where every container sees it."""
        return shutil.copy(PROGRAMS / name, self.work)
