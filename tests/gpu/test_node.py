"""What gpurun says about the node, and how it picks GPUs. These need an idle GPU, and run alone."""

import json
import subprocess
import sys
from pathlib import Path

from support import GPURUN, IMAGE, GpuTest, gpurun, run

HOLD_A_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True)
sys.stdin.read()
"""


def query(field):
    return run(["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]).stdout.splitlines()


class Node(GpuTest):
    def start(self, *argv):
        """Starts a process that lasts until its input closes, and returns it with its first line."""
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.addCleanup(lambda: process.returncode is not None or process.communicate())
        return process, process.stdout.readline().strip()

    def test_doctor_agrees_with_nvidia_smi(self):
        print(gpurun("doctor").stdout)
        report = json.loads(gpurun("doctor", "--json").stdout)
        gpus = [gpu for gpu in report["gpus"] if gpu["open"]]
        self.assertEqual(report["driver"]["version"], query("driver_version")[0])
        self.assertIn(f"CUDA Version: {report['driver']['cuda']}", run(["nvidia-smi"]).stdout)
        self.assertEqual([gpu["model"] for gpu in gpus], query("name"))
        self.assertEqual([gpu["compute_capability"] for gpu in gpus], query("compute_cap"))
        self.assertEqual([gpu["mode"] for gpu in gpus], [mode.lower().split("_")[0] for mode in query("compute_mode")])

    def test_doctors_target_entry_checks_like_the_node_itself(self):
        Path("targets.toml").write_text(gpurun("doctor", "--target", "this").stdout)
        verdicts = [
            json.loads(gpurun("check", "--format", "json", *target, IMAGE).stdout)["results"][0]["verdict"]
            for target in ([], ["--targets", "targets.toml"])
        ]
        self.assertEqual(verdicts[0], verdicts[1])
        self.assertIn(verdicts[0], ["works", "works-with-limits"])

    def test_auto_takes_gpus_that_no_other_launch_has_claimed(self):
        count = len(query("name"))
        show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; cat"]
        holder, picked = self.start(GPURUN, "--gpus", f"auto:{count}", IMAGE, *show)
        self.assertEqual(len(picked.split(",")), count)
        self.assertIn("claimed by another launch", gpurun("--gpus", "auto", IMAGE, "true", check=False).stderr)
        holder.communicate()
        self.assertIn(gpurun("--gpus", "auto", IMAGE, *show).stdout.strip(), picked.split(","))

    def test_auto_passes_over_a_gpu_that_another_program_uses(self):
        self.assertEqual(self.start(sys.executable, "-c", HOLD_A_CONTEXT)[1], "0")
        refused = gpurun("--gpus", f"auto:{len(query('name'))}", IMAGE, "true", check=False)
        self.assertEqual(refused.returncode, 255)
        self.assertIn("runs a process", refused.stderr)
