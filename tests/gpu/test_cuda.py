"""CUDA programs, built inside the image by its nvcc."""

import glob
import os
import subprocess
from pathlib import Path

from support import GPURUN, IMAGE, GpuTest, gpurun


class Cuda(GpuTest):
    def build(self, name, *flags):
        gpurun(IMAGE, "nvcc", "-arch=native", "-o", name, self.program(f"{name}.cu"), *flags)
        return f"./{name}"

    def test_a_program_built_by_nvcc_calls_cublas(self):
        result = gpurun(IMAGE, self.build("gemm", "-lcublas"))
        self.assertEqual((result.stdout, result.stderr), ("product 256\n", ""))

    def test_two_ranks_share_device_memory(self):
        program = self.build("ipc")
        os.mkfifo("handles")
        os.mkfifo("done")
        for flags in [["--sharens"], []]:
            with self.subTest(flags):
                ranks = [self.start_rank(rank, *flags, IMAGE, program) for rank in range(2)]
                outputs = [rank.communicate(timeout=60)[0] for rank in ranks]
                self.assertEqual(outputs, ["the peer wrote 42\n", ""])

    def start_rank(self, rank, *arguments):
        env = os.environ | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"}
        process = subprocess.Popen([GPURUN, *arguments], env=env, stdout=subprocess.PIPE, text=True)
        self.addCleanup(process.kill)
        return process

    def test_the_hosts_nsight_compute_profiles_a_kernel(self):
        if not glob.glob("/opt/nvidia/nsight-compute/*/ncu"):
            self.skipTest("this node has no /opt/nvidia/nsight-compute")
        self.assertNotEqual(gpurun(IMAGE, "test", "-e", "/opt/nvidia/nsight-compute", check=False).returncode, 0)
        metric = ["--clock-control", "none", "--metrics", "smsp__inst_executed.sum"]
        gpurun(IMAGE, "ncu", *metric, "--export", "profile", self.build("probe"))
        self.assertTrue(Path("profile.ncu-rep").exists())
        report = gpurun(IMAGE, "ncu", "--import", "profile.ncu-rep").stdout
        self.assertRegex(report, r"(?s)answer.*smsp__inst_executed\.sum\s+inst\s+[1-9]")
