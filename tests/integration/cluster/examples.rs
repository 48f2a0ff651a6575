//! The Slurm scripts of docs/jobs.md, submitted as they stand there.

use super::slurm::*;
use crate::support::*;

const PYTHON: &str = r#"#!/bin/sh
[ "$2" != --checkpoint-on=USR1 ] || exec signal-probe probe
echo "$1 read $(cat) on GPU $CUDA_VISIBLE_DEVICES"
"#;
const TORCHRUN: &str = "#!/bin/sh\necho $(hostname) $CUDA_VISIBLE_DEVICES $1 $5\n";
const SIMULATE: &str = "#!/bin/sh\necho $(hostname) GPU $CUDA_VISIBLE_DEVICES\nexec mpi-exchange 1024\n";

#[test]
fn the_documented_slurm_scripts_run() {
    require!(Slurm, Program("mksquashfs"));
    let (cluster, scratch) = (&WITHOUT_CGROUPS, &Scratch::new());
    let page = std::fs::read_to_string(repository("docs/jobs.md")).unwrap();
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("bash\n"));
    let scripts: Vec<_> = blocks.filter(|block| block.contains("#SBATCH")).collect();
    let [one_gpu, torchrun, mpi, checkpoint] = scripts[..] else { panic!("test each script of {scripts:#?}") };

    scratch.copy(tool("cluster"), "root");
    scratch.write_executable("root/bin/python", PYTHON);
    scratch.write_executable("root/bin/torchrun", TORCHRUN);
    scratch.write_executable("simulate", SIMULATE);
    scratch.write("input.dat", "samples");
    scratch.bash("mksquashfs root torch.sif -quiet -comp lz4; ln torch.sif mpi.sif").run().succeeds();

    let _gpus = cluster.reserve_gpus(scratch);
    let submit = |job: &str, meanwhile: &str| {
        let script = format!(
            "JOB=$(sbatch --parsable -o out -e err); {meanwhile}
            await has_ended $JOB; cat err >&2; scontrol show job $JOB | grep -o JobState=COMPLETED; sort out"
        );
        cluster.bash(scratch, &script).stdin(job).env("OMPI_MCA_mpi_yield_when_idle", "1").run()
    };
    let completed = |output: &str| format!("JobState=COMPLETED\n{output}");

    submit(one_gpu, "").prints(completed(""));
    assert_eq!(scratch.read("output.txt"), "train.py read samples on GPU 0\n");

    let on = |node| format!("{node} 0,1,2,3 --nnodes=2 --rdzv-endpoint=node1:29500\n");
    submit(torchrun, "").prints(completed(&(on("node1") + &on("node2"))));

    submit(mpi, "").prints(completed("node1 GPU 0\nnode1 GPU 1\nnode1 node1 node2 node2\nnode2 GPU 0\nnode2 GPU 1\n"));

    let warn = "await test -s probe.0; scancel --signal=USR1 $JOB; await grep -q USR1 probe.0; touch probe.stop";
    submit(checkpoint, warn).prints(completed(""));
    assert_eq!(scratch.read("probe.0"), "ready\nUSR1\n");
}
