name: gpurun check
description: Say whether a job will run on a cluster's drivers and GPUs. It needs no GPU, and compiles nothing.
inputs:
  image:
    description: An image file, a directory, or a reference such as docker-archive:app.tar
    required: true
  command:
    description: The job's command line, quoted as for a shell
    default: ""
  targets:
    description: The cluster's targets file
    default: ""
  options:
    description: Other flags of gpurun check, such as --gpu a100 or --strict, quoted as for a shell
    default: ""
  version:
    description: The release of gpurun
    default: 0.1.0
  releases:
    description: The address of the folder with that release's tarballs and SHA256SUMS, if not that of this repository
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      env:
        REPOSITORY: ${{ github.server_url }}/${{ github.action_repository }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_TARGETS: ${{ inputs.targets }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_VERSION: ${{ inputs.version }}
        INPUT_RELEASES: ${{ inputs.releases }}
      run: '"$GITHUB_ACTION_PATH/packaging/ci/github"'
