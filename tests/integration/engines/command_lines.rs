//! The exact command lines of engines that are too large to install for a test.

use super::registry_with_bash;
use crate::support::*;

const NEXTFLOW_TASK: &str = r#"mkdir -p work/ab inputs; echo input >inputs/a; cd work/ab
echo 'cat ../../inputs/a /etc/marker >out; touch ../../inputs/new 2>/dev/null || echo read-only; touch ~/cache; exit 3' >.command.sh
NXF_TASK_WORKDIR=$PWD"#;

/// What Nextflow 26.08 writes into `.command.run` for the engine `name`.
fn nextflow_launch(name: &str, options: &str, image: &str, command: &str) -> String {
    let prefix = name.to_uppercase();
    format!(
        r#"set +u; env - PATH="$PATH" ${{TMP:+{prefix}ENV_TMP="$TMP"}} ${{TMPDIR:+{prefix}ENV_TMPDIR="$TMPDIR"}} \
        {prefix}ENV_NXF_TASK_WORKDIR="$NXF_TASK_WORKDIR" {name} exec --no-home --pid -B $W/work \
        -B $W/inputs:$W/inputs:ro {options} {image} /bin/bash -c "cd \"$NXF_TASK_WORKDIR\"; {command}""#
    )
}

#[test]
fn nextflow_launches_tasks_with_an_empty_environment() {
    require!(Part("bash"));
    for (name, options) in
        [("singularity", ""), ("apptainer", "--nv"), ("singularity", "--cpus 2 --memory 1024m --no-oci")]
    {
        let scratch = Scratch::outside_tmp();
        let launch = nextflow_launch(name, options, "$TOOLS/bash.sif", "/bin/bash -ue .command.sh");
        scratch.bash(format!("{NEXTFLOW_TASK}\n{launch}")).run().exits(3).stdout_is("read-only\n");
        assert_eq!(scratch.read("work/ab/out"), "input\nfixture\n");
    }
}

#[test]
fn a_nextflow_task_gets_the_gpus_of_the_job_that_started_it() {
    require!(Slurm);
    let (cluster, scratch) = (&crate::cluster::slurm::WITHOUT_CGROUPS, &Scratch::new());
    let launch = nextflow_launch("singularity", "--nv", "$SIF", "show CUDA_VISIBLE_DEVICES");
    scratch.write("command.run", format!("{NEXTFLOW_TASK}\n{launch}\nexit $?"));
    let _gpus = cluster.reserve_gpus(scratch);
    let outcome = cluster.bash(scratch, "srun --gres=gpu:2 bash command.run").run();
    outcome.prints("CUDA_VISIBLE_DEVICES=<0,1>\n").stderr_has("parent");
}

#[test]
fn toil_adds_nv_to_miniwdls_line_and_passes_its_gpus_in_a_variable() {
    require!(Part("bash"));
    for options in ["--containall --no-mount hostfs --fakeroot", "--containall --no-mount hostfs", "--no-mount hostfs"]
    {
        let scratch = Scratch::outside_tmp();
        scratch.write("command", "show CUDA_VISIBLE_DEVICES; pwd; touch made");
        let script = format!(
            "mkdir work tmp; touch stdout.txt stderr.txt; C=/mnt/miniwdl_task_container
            CUDA_VISIBLE_DEVICES=0,1 SINGULARITYENV_CUDA_VISIBLE_DEVICES=1 SINGULARITY_CACHEDIR=~/.singularity \
            singularity exec --nv --pwd $C/work {options} --bind $W/stdout.txt:$C/stdout.txt \
                --bind $W/stderr.txt:$C/stderr.txt --bind $W/command:$C/command:ro --bind $W/work:$C/work \
                --bind $W/tmp:/tmp --bind $W/tmp:/var/tmp $TOOLS/bash.sif \
                /bin/sh -c '/bin/bash ../command >> ../stdout.txt 2>> ../stderr.txt'
            cat stdout.txt stderr.txt; ls work"
        );
        scratch.bash(script).run().prints("CUDA_VISIBLE_DEVICES=<1>\n/mnt/miniwdl_task_container/work\nmade\n");
    }
}

#[test]
fn nextflow_pulls_to_exactly_the_name_that_it_gives() {
    require!(Part("bash"), Program("docker-registry"), Program("skopeo"), Program("umoci"));
    let scratch = Scratch::new();
    let (_registry, reference) = registry_with_bash(&scratch);
    let script = "mkdir images; cd images
        singularity pull --no-https --name tools-bash-1.img.pulling.1766666666666 $1 > /dev/null
        ls -A; mv * tools-bash-1.img; singularity exec tools-bash-1.img cat /etc/marker";
    scratch.bash(script).arg(reference).run().prints("tools-bash-1.img.pulling.1766666666666\nfixture\n");
}

#[test]
fn cromwell_fills_the_cache_and_its_workers_run_offline() {
    require!(Part("bash"), Program("docker-registry"), Program("skopeo"), Program("umoci"));
    let scratch = Scratch::outside_tmp();
    let (registry, reference) = registry_with_bash(&scratch);
    let run =
        |script: &str| scratch.bash(script).arg(&reference).env("SINGULARITY_CACHEDIR", scratch.mkdir("cache")).run();
    run(r#"flock --exclusive --timeout 900 $SINGULARITY_CACHEDIR/singularity_pull_flock \
            singularity exec --containall $1 echo "successfully pulled $1!"
        singularity build --sandbox sandbox $1"#)
    .prints(format!("successfully pulled {reference}!\n"));
    drop(registry);

    scratch.write("call/execution/script", "cd /cromwell-executions/call/execution; cat /etc/marker; echo $? >rc");
    let task = "--containall --bind $W/call:/cromwell-executions/call";
    for image in ["$1", "--userns sandbox"] {
        let script = format!("singularity exec {task} {image} /bin/bash /cromwell-executions/call/execution/script");
        run(&format!("{script}; cat call/execution/rc; rm call/execution/rc")).prints("fixture\n0\n");
    }
}
