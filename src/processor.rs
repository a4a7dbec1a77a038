//! Refuses to run on a processor that lacks the instructions which this build uses.

/// Call this first. The usual feature test is no use here: it takes for granted whatever the build enables.
#[cfg(all(target_arch = "x86_64", target_feature = "avx2"))]
pub fn is_supported() -> bool {
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    // FMA, MOVBE, saving of vector registers, AVX and F16C; then BMI1, AVX2 and BMI2.
    const BASIC: u32 = 1 << 12 | 1 << 22 | 1 << 27 | 1 << 28 | 1 << 29;
    const EXTENDED: u32 = 1 << 3 | 1 << 5 | 1 << 8;
    // Written with no complement, which the compiler would turn into one of these very instructions.
    __cpuid(0).eax >= 7
        && std::hint::black_box(__cpuid(1).ecx & BASIC) == BASIC
        && std::hint::black_box(__cpuid_count(7, 0).ebx & EXTENDED) == EXTENDED
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "avx2")))]
pub fn is_supported() -> bool {
    true
}

pub const REFUSAL: &[u8] =
    b"error: this build needs a processor with AVX2; build Collet with RUSTFLAGS= to run it on this one\n";
