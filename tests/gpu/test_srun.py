"""pyxis's flags, through the link named srun. These need a Slurm that has this node's GPUs."""

import os
import shutil
import unittest

from support import GPURUN, IMAGE, GpuTest, gpurun, run

HAS_SLURM = shutil.which("sinfo") and (os.environ.get("SLURM_CONF") or os.path.exists("/etc/slurm/slurm.conf"))


@unittest.skipUnless(HAS_SLURM, "this node is in no Slurm cluster")
class Srun(GpuTest):
    def setUp(self):
        super().setUp()
        gpurun("build", "torch.sqsh", IMAGE, timeout=600)
        (self.work / "srun").symlink_to(GPURUN)

    def srun(self, *arguments, **variables):
        container = ["--container-image=./torch.sqsh", f"--container-mounts={self.work}:/work", "--container-workdir=/work"]
        variables["PATH"] = f"{self.work}:{os.environ['PATH']}"
        return run(["srun", "--gres=gpu:1", *container, *arguments], env=variables).stdout

    def test_a_step_trains_from_an_enroot_image(self):
        self.program("train.py")
        for more in ([], ["--container-name=torch", "--container-writable"], ["--container-remap-root"]):
            with self.subTest(more):
                self.assertEqual(self.srun(*more, "python", "train.py"), "cudnn True\nlearnt True\n")

    def test_tasks_on_two_nodes_train_together_by_pytorchs_variables(self):
        self.program("train_together.py")
        output = self.srun("--nodes=2", "--ntasks=4", "python", "train_together.py", PYTORCH_VERSION="2")
        self.assertEqual(sorted(output.splitlines()), [f"rank {rank} of 4 has the mean gradient" for rank in range(4)])
