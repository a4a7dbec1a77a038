//! Refuses to run on a processor that lacks the instructions which this build uses.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::hint::black_box;
use std::io::Write;

/// The allocator sets itself up before `main`, with those very instructions. The loader calls this earlier still.
// SAFETY: the section holds pointers to C functions, and this one needs nothing to have been set up.
#[allow(unsafe_code)]
#[unsafe(link_section = ".preinit_array")]
#[used]
static CHECK: extern "C" fn() = check;

/// The usual feature test is no use here: it takes for granted whatever the build enables.
extern "C" fn check() {
    // FMA, MOVBE, saving of vector registers, AVX and F16C; then BMI1, AVX2 and BMI2.
    const BASIC: u32 = 1 << 12 | 1 << 22 | 1 << 27 | 1 << 28 | 1 << 29;
    const EXTENDED: u32 = 1 << 3 | 1 << 5 | 1 << 8;
    // Left to itself, the compiler would test these masks with a BMI1 instruction.
    let has = |bits: u32, wanted: u32| black_box(bits & wanted) == wanted;
    if !(__cpuid(0).eax >= 7 && has(__cpuid(1).ecx, BASIC) && has(__cpuid_count(7, 0).ebx, EXTENDED)) {
        let refusal = b"error: this build needs a processor with AVX2; build Collet with RUSTFLAGS= for this one\n";
        let _ = std::io::stderr().write_all(refusal);
        std::process::exit(1);
    }
}
