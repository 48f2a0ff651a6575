//! Snakemake, cwltool and miniwdl themselves. Each runs a step that reads an input and the image's `/etc/marker`.

use super::registry_with_bash;
use crate::support::*;

const RESULT: &str = "input\nfixture\n";

fn engine<'a>(scratch: &'a Scratch, script: &str) -> Job<'a> {
    scratch.write("in put.txt", "input\n");
    scratch.bash(format!("PATH=$PATH:$TOOLS/engines/bin; {script}"))
}

fn snakemake(scratch: &Scratch, image: &str) {
    let rule = format!(
        "rule step:\n  input: 'in put.txt'\n  output: 'result'\n  container: '{image}'
  shell: 'cat {{input:q}} /etc/marker >{{output}}'\n"
    );
    scratch.write("Snakefile", rule);
    engine(scratch, "snakemake --cores 1 --sdm apptainer >&2; cat result").run().prints(RESULT);
}

fn cwltool(scratch: &Scratch, key: &str, image: &str) -> Outcome {
    let tool = serde_json::json!({
        "cwlVersion": "v1.2",
        "class": "CommandLineTool",
        "requirements": { "DockerRequirement": { key: image } },
        "baseCommand": "cat",
        "arguments": ["$(inputs.text.path)", "/etc/marker"],
        "inputs": { "text": "File" },
        "outputs": { "result": "stdout" },
        "stdout": "result",
    });
    scratch.write("step.cwl", tool.to_string());
    let outcome =
        engine(scratch, "cwltool --singularity --relax-path-checks step.cwl --text 'in put.txt' >&2; cat result").run();
    outcome.prints(RESULT);
    outcome
}

fn miniwdl(scratch: &Scratch, image: &str) {
    let task = format!(
        r#"version 1.0
        task step {{
            input {{ File text }}
            command <<< cat '~{{text}}' /etc/marker >result >>>
            output {{ File result = "result" }}
            runtime {{ docker: "{image}" }}
        }}"#
    );
    scratch.write("step.wdl", task);
    let script = "export MINIWDL__SCHEDULER__CONTAINER_BACKEND=singularity MINIWDL__SINGULARITY__IMAGE_CACHE=$W/images
        miniwdl run step.wdl 'text=in put.txt' --dir run/. >&2; cat run/out/result/result";
    engine(scratch, script).run().prints(RESULT);
}

#[test]
fn snakemake_runs_a_step_in_a_local_image() {
    require!(Part("engines"), Part("bash"));
    snakemake(&Scratch::outside_tmp(), tool("bash.sif").to_str().unwrap());
}

#[test]
fn cwltool_runs_a_step_in_a_local_image() {
    require!(Part("engines"), Part("bash"));
    let scratch = Scratch::outside_tmp();
    // It chooses this flag by the wording of the error for a missing command.
    cwltool(&scratch, "dockerImageId", fixture("docker-cmd.sif").to_str().unwrap()).stderr_has("--userns");
}

#[test]
fn miniwdl_runs_a_step_in_a_local_image() {
    require!(Part("engines"), Part("bash"));
    let scratch = Scratch::outside_tmp();
    scratch.copy(tool("bash.sif"), "images/docker___local_1.sif");
    miniwdl(&scratch, "local:1");
}

#[test]
fn snakemake_pulls_an_image_and_runs_a_step_in_it() {
    require!(Part("engines"), Part("bash"), Program("docker-registry"), Program("skopeo"), Program("umoci"));
    let scratch = Scratch::outside_tmp();
    let (_registry, reference) = registry_with_bash(&scratch);
    snakemake(&scratch, &reference);
}

#[test]
fn cwltool_pulls_an_image_and_runs_a_step_in_it() {
    require!(Part("engines"), Part("bash"), Program("docker-registry"), Program("skopeo"), Program("umoci"));
    let scratch = Scratch::outside_tmp();
    let (_registry, reference) = registry_with_bash(&scratch);
    cwltool(&scratch, "dockerPull", reference.trim_start_matches("docker://"));
}

#[test]
fn miniwdl_pulls_an_image_and_runs_a_step_in_it() {
    require!(Part("engines"), Part("bash"), Program("docker-registry"), Program("skopeo"), Program("umoci"));
    let scratch = Scratch::outside_tmp();
    let (_registry, reference) = registry_with_bash(&scratch);
    miniwdl(&scratch, reference.trim_start_matches("docker://"));
}
