//! Tuning of the C allocator, for the launcher and the image server.

/// Makes the allocator reuse freed blocks, since fresh pages cost as much as the decompression that fills them, and
/// keeps it to one arena, since each further one reserves 64 MiB of a job's `ulimit -v`.
pub fn keep_freed() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)]
    {
        // SAFETY: the call takes no pointers.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Gives freed memory back to the kernel.
pub fn return_freed() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}
