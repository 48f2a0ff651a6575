help([[Makes the commands singularity and apptainer, and ./image.sif, run gpurun.]])
whatis("Description: gpurun under the names singularity and apptainer")
conflict("singularity", "apptainer")

local prefix = [[@PREFIX@]]
if prefix == "" then
    prefix = myFileName():match("^(.*)/share/modulefiles/")
end

prepend_path("PATH", pathJoin(prefix, "libexec/gpurun"))
