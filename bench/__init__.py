"""Measures gpurun beside Apptainer, Charliecloud and the unpacked tree. See docs/performance.md."""
