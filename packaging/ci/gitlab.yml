# A job to extend. docs/checking.md has an example.
.gpurun-check:
  image: buildpack-deps:stable-curl
  variables:
    CHECK_VERSION: "0.1.0"
    CHECK_RELEASES: "" # The address of the folder with that release's tarballs and SHA256SUMS
    CHECK_IMAGE: docker://$CI_REGISTRY_IMAGE:$CI_COMMIT_SHA
    CHECK_OPTIONS: --targets cluster.toml # This and the command are quoted as for a shell
    CHECK_COMMAND: ""
  script:
    - |
      set -eu
      name=gpurun-$CHECK_VERSION-$(uname -m) folder=$(mktemp -d)
      curl --fail --silent --show-error --location --retry 3 --output-dir "$folder" \
        --remote-name "${CHECK_RELEASES:?}/$name.tar.gz" --remote-name "$CHECK_RELEASES/SHA256SUMS"
      (cd "$folder" && grep -F "  $name.tar.gz" SHA256SUMS | sha256sum --check --quiet && tar -xzf "$name.tar.gz")
      # The job's token goes to the project's own registry alone.
      case $CHECK_IMAGE in
      "docker://${CI_REGISTRY:-}/"*)
        export GPURUN_DOCKER_USERNAME="$CI_REGISTRY_USER" GPURUN_DOCKER_PASSWORD="$CI_REGISTRY_PASSWORD" ;;
      esac
      printf '%s "%s" %s' "$CHECK_OPTIONS" "$CHECK_IMAGE" "$CHECK_COMMAND" |
        xargs "$folder/$name/bin/gpurun" check --format junit >gpurun-check.xml
  artifacts:
    when: always
    reports:
      junit: gpurun-check.xml
