"""PyTorch, from the gzip SIF."""

from support import IMAGE, GpuTest, gpurun


class PyTorch(GpuTest):
    def test_training_uses_cudnn_and_lowers_the_loss(self):
        self.assertEqual(gpurun(IMAGE, "python3", self.program("train.py")).stdout, "cudnn True\nlearnt True\n")

    def test_torch_compile_builds_and_runs_a_triton_kernel(self):
        caches = {"TRITON_CACHE_DIR": str(self.work / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(self.work / "inductor")}
        result = gpurun(IMAGE, "env", "-u", "LD_LIBRARY_PATH", "python3", self.program("compiled.py"), env=caches)
        self.assertEqual(result.stdout, "agrees True\n")
        self.assertTrue(list(self.work.rglob("*.cubin")))

    def test_torchrun_reduces_over_nccl(self):
        ranks = ["--nproc-per-node", "gpu", "--master-addr", "127.0.0.1"]
        result = gpurun(IMAGE, "torchrun", *ranks, self.program("all_reduce.py"), env={"NCCL_SOCKET_IFNAME": "lo"})
        self.assertIn("nccl 3\n", result.stdout)
