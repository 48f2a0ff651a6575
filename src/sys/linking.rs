//! Keeps the binary to one shared library. Loading each further one takes a hundredth of a launch.

// Without this, unwinding comes from libgcc_s.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

/// The only function of libm that the binary needs: progress bars estimate their rate with it.
// SAFETY: it has the signature and the meaning of the C library's function, and is not exported.
#[unsafe(no_mangle)]
extern "C" fn pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}

/// Calls to `pow` appear only after link-time optimisation has dropped what seems unused.
#[used]
static KEPT: extern "C" fn(f64, f64) -> f64 = pow;
