//! Choosing an instruction set at run time.

use std::sync::OnceLock;
use std::time::Instant;

use half::bf16;

use crate::isa::Isa;
use crate::isa::portable::Portable;
#[cfg(target_arch = "x86_64")]
use crate::isa::{avx2::Avx2, avx512, avx512::Avx512};
use crate::{Cpu, Error, Precision, Result};

/// The environment variable that forces a kernel by its name.
const OVERRIDE: &str = "TOKENMILL_KERNEL";

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Kernel {
    name: &'static str,
    has_bf16: bool,
    /// For products in f32.
    uses_winograd: bool,
    isa: &'static dyn Dispatch,
}

impl Kernel {
    /// Every kernel that runs here, fastest first.
    pub fn available() -> &'static [Self] {
        static KERNELS: OnceLock<Vec<Kernel>> = OnceLock::new();
        KERNELS.get_or_init(|| {
            let mut kernels = Vec::new();
            #[cfg(target_arch = "x86_64")]
            if let Some(plain) = Avx512::<{ avx512::PLAIN }>::detect() {
                if let Some(pairs) = Avx512::<{ avx512::BF16 }>::detect() {
                    let amx = Avx512::<{ avx512::AMX }>::detect().filter(|&amx| products_agree(amx, pairs));
                    kernels.extend(amx.map(|amx| Self::with_bf16("amx", plain, amx)));
                    kernels.push(Self::with_bf16("avx512-bf16", plain, pairs));
                }
                kernels.extend(Self::in_f32("avx512", "avx512-winograd", plain));
            }
            #[cfg(target_arch = "x86_64")]
            if let Some(isa) = Avx2::detect() {
                kernels.extend(Self::in_f32("avx2", "avx2-winograd", isa));
            }
            #[cfg(target_arch = "aarch64")]
            kernels.extend(crate::isa::neon::Neon::detect().map(|isa| Self::new("neon", isa)));
            kernels.push(Self::new("portable", Portable::<false>));
            kernels
        })
    }

    /// The kernel that `TOKENMILL_KERNEL` names, or else the fastest in that precision.
    pub fn chosen(precision: Precision) -> Result<Self> {
        let kernels = Self::available();
        let Some(name) = std::env::var(OVERRIDE).ok().filter(|name| !name.is_empty()) else {
            let fastest = kernels.iter().find(|kernel| precision == Precision::Bf16 || !kernel.has_bf16);
            return Ok(*fastest.expect("the portable kernel has no unit for bf16"));
        };
        kernels.iter().find(|kernel| kernel.name == name).copied().ok_or_else(|| {
            let names: Vec<_> = kernels.iter().map(Self::name).collect();
            Error::Device(format!("{OVERRIDE} is `{name}`, but this processor runs only: {}", names.join(", ")))
        })
    }

    fn new(name: &'static str, isa: impl Isa) -> Self {
        Self {
            name,
            has_bf16: false,
            uses_winograd: false,
            isa: Box::leak(Box::new(ByPrecision { f32: isa, bf16: isa })),
        }
    }

    /// An instruction set's kernels without Winograd's identity and with it, the faster first.
    #[cfg(target_arch = "x86_64")]
    fn in_f32(plain_name: &'static str, winograd_name: &'static str, isa: impl Isa) -> [Self; 2] {
        let plain = Self::new(plain_name, isa);
        let winograd = Self { name: winograd_name, uses_winograd: true, ..plain };
        if has_spare_adders() { [winograd, plain] } else { [plain, winograd] }
    }

    /// A bf16 unit's blocks and strips do not suit f32, which therefore runs on the instruction set without the unit.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn with_bf16(name: &'static str, f32: impl Isa, bf16: impl Isa) -> Self {
        Self { name, has_bf16: true, uses_winograd: false, isa: Box::leak(Box::new(ByPrecision { f32, bf16 })) }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether bf16 products are faster than f32 ones.
    pub fn has_bf16(&self) -> bool {
        self.has_bf16
    }

    pub fn device(&self, precision: Precision) -> Cpu {
        let mut device = self.isa.device(precision);
        device.uses_winograd = self.uses_winograd && precision == Precision::F32;
        device
    }

    /// Measures the floating-point operations a second that the current pool reaches with no memory traffic.
    pub fn peak(&self, precision: Precision) -> f64 {
        let round = |_| {
            let start = Instant::now();
            let operations: usize = rayon::broadcast(|_| self.isa.spin(precision, 4_000_000)).iter().sum();
            operations as f64 / start.elapsed().as_secs_f64()
        };
        (0..10).map(round).fold(0.0, f64::max)
    }
}

struct ByPrecision<F, B> {
    f32: F,
    bf16: B,
}

/// [`ByPrecision`] with its types erased.
trait Dispatch: Sync {
    fn device(&self, precision: Precision) -> Cpu;
    fn spin(&self, precision: Precision, steps: usize) -> usize;
}

impl<F: Isa, B: Isa> Dispatch for ByPrecision<F, B> {
    fn device(&self, precision: Precision) -> Cpu {
        match precision {
            Precision::F32 => Cpu::new::<F, f32>(self.f32, precision),
            Precision::Bf16 => Cpu::new::<B, bf16>(self.bf16, precision),
        }
    }

    fn spin(&self, precision: Precision, steps: usize) -> usize {
        match precision {
            Precision::F32 => self.f32.spin::<f32>(steps),
            Precision::Bf16 => self.bf16.spin::<bf16>(steps),
        }
    }
}

/// Whether two adders work beside the two multiply-add units, as in AMD's Zen 3 and later.
#[cfg(target_arch = "x86_64")]
fn has_spare_adders() -> bool {
    use std::arch::x86_64::{__cpuid, CpuidResult};

    const ZEN_3_FAMILY: u32 = 0x19;
    let CpuidResult { ebx, ecx, edx, .. } = __cpuid(0);
    let is_amd = [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD";
    let signature = __cpuid(1).eax;
    let base_family = signature >> 8 & 0xf;
    let extended_family = signature >> 20 & 0xff;
    is_amd && base_family + extended_family >= ZEN_3_FAMILY
}

/// Compares two kernels on small whole numbers, whose sums are exact in any order.
#[cfg(target_arch = "x86_64")]
pub(crate) fn products_agree(candidate: impl Isa, trusted: impl Isa) -> bool {
    use crate::isa::{Element, PANEL, Product, Upcoming};

    fn product<E: Element>(isa: impl Isa, a: &[E], b: &[E]) -> Vec<f32> {
        let rows = 64;
        let a_stride = 4 * PANEL;
        let c_stride = PANEL + 16;
        let upcoming = Upcoming([bytemuck::cast_slice(b), &[]]);
        let mut sums = vec![1.0; rows * c_stride];
        for accumulate in [false, true] {
            let c = &mut sums;
            isa.enter(|| Product { rows, a, a_stride, b, beside: None, c, c_stride, accumulate, upcoming }.run(isa));
        }
        sums
    }

    let numbers = |count: usize, period: usize| (0..count).map(move |i| bf16::from_f32((i * i % period) as f32 - 9.0));
    let a: Vec<_> = numbers(64 * 4 * PANEL, 23).collect();
    let b: Vec<_> = numbers(3 * PANEL * PANEL, 19).collect();
    // A panel is read as 32-bit words, so it is given their alignment.
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(&b);
    let b = bytemuck::cast_slice(&words);
    product(candidate, &a, b) == product(trusted, &a, b)
}
