help([[gpurun runs a SIF or OCI image inside a job step, with the job's GPUs. See `man gpurun`.]])
whatis("Description: Run a GPU container inside a job step, without privilege")

local prefix = [[@PREFIX@]]
if prefix == "" then
    prefix = myFileName():match("^(.*)/share/modulefiles/")
end

prepend_path("PATH", pathJoin(prefix, "bin"))
prepend_path("MANPATH", pathJoin(prefix, "share/man"))
