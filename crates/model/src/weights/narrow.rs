//! Matrices that a checkpoint stores in FP8 or MXFP4: how their tensors are named and shaped, and reading them.

use std::io;
use std::ops::Range;

use tokenmill_kernels::{Float, Narrow, NarrowRows, StoredRows, power_of_two};
use tokenmill_record::quoted;

use super::tensor::RawRows;
use super::{Share, WeightSource};
use crate::Result;
use crate::config::{self, Config};
use crate::spec::LinearSpec;

const FP8: &str = "F8_E4M3";
/// The types of a scale that is a bare exponent.
const EXPONENTS: [&str; 2] = ["U8", "F8_E8M0"];
/// What follows a weight's name in that of its scales. Both multiply it, whatever the first is called.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// Those of the codes and of their scales.
const MXFP4_SUFFIXES: [&str; 2] = ["_blocks", "_scales"];

const COMPRESSED_TENSORS: &str = "compressed-tensors";
const METHODS: [&str; 4] = ["fp8", "fbgemm_fp8", COMPRESSED_TENSORS, "mxfp4"];
const DEFAULT_FP8_BLOCK: [usize; 2] = [128, 128];
const UNSUPPORTED: &str = "`quantization_config` is not supported";

/// What `quantization_config` says beyond what the tensors show.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quantization {
    /// The outputs and inputs that share an FP8 scale.
    block: Option<[usize; 2]>,
}

impl Quantization {
    pub fn parse(config: &Config) -> config::Result<Self> {
        let mut settings = config.section("quantization_config")?;
        if settings.fields.is_empty() {
            settings = config.section("text_config")?.section("quantization_config")?;
        }
        if settings.fields.is_empty() {
            return Ok(Self::default());
        }
        let mut block = settings.get("weight_block_size")?;
        let method: String = settings.require("quant_method").map_err(|cause| format!("{UNSUPPORTED}: {cause}"))?;
        if !METHODS.contains(&method.as_str()) {
            return Err(format!(
                "{UNSUPPORTED}: it is for `{method}`. FP8 and MXFP4 are read from {}",
                quoted(METHODS)
            ));
        }
        if method == "fp8" {
            block = block.or(Some(DEFAULT_FP8_BLOCK));
        }
        if method == COMPRESSED_TENSORS {
            let format: String = settings.require("format")?;
            let groups = settings.section("config_groups")?.fields;
            let holds_floats = format == "float-quantized"
                || format == "naive-quantized" && groups.values().all(|group| group["weights"]["type"] == "float");
            if !holds_floats {
                return Err(format!("{UNSUPPORTED}: its `{format}` weights are not FP8"));
            }
            if !settings.section("transform_config")?.fields.is_empty() {
                return Err(format!("{UNSUPPORTED}: it has a `transform_config`"));
            }
            for group in groups.values() {
                block = block.or(serde::Deserialize::deserialize(&group["weights"]["block_structure"]).ok());
            }
        }
        Ok(Self { block })
    }
}

/// The tensors of a narrow matrix, as the headers describe them.
pub(super) struct NarrowTensors {
    pub codes: String,
    pub scales: String,
    /// The outputs and inputs that share a scale, in FP8.
    block: Option<[usize; 2]>,
}

impl WeightSource {
    /// For a weight that an adapter replaces.
    pub(super) fn remove_narrow_parts(&mut self, weight: &str) {
        for suffix in SCALE_SUFFIXES.iter().chain(&MXFP4_SUFFIXES) {
            self.tensors.remove(&format!("{weight}{suffix}"));
        }
    }

    /// `None` if the matrix is not stored narrow.
    pub(super) fn narrow_tensors(&self, spec: &LinearSpec) -> Result<Option<NarrowTensors>> {
        let weight = spec.weight_name();
        let [blocks, scales] = MXFP4_SUFFIXES.map(|suffix| format!("{weight}{suffix}"));
        if self.has(&blocks) {
            self.mxfp4_tensors(spec, blocks, scales).map(Some)
        } else if self.dtype(&weight) == Some(FP8) && !spec.is_transposed() {
            self.fp8_tensors(spec, weight).map(Some)
        } else {
            Ok(None)
        }
    }

    /// They have a row for each output, also where the wide tensor is transposed.
    fn mxfp4_tensors(&self, spec: &LinearSpec, codes: String, scales: String) -> Result<NarrowTensors> {
        let group = Narrow::Mxfp4.group();
        let groups = spec.inputs.div_ceil(group);
        self.check(&codes, &spec.for_each_matrix(&[spec.stored_outputs(), groups, group / 2]))?;
        self.check(&scales, &spec.for_each_matrix(&[spec.stored_outputs(), groups]))?;
        let are_bytes = self.dtype(&codes) == Some("U8") && self.holds_exponents(&scales);
        if !are_bytes || !spec.inputs.is_multiple_of(group) {
            return Err(
                self.fault(format!("`{codes}` and `{scales}` are not MXFP4: bytes, for whole groups of {group}"))
            );
        }
        Ok(NarrowTensors { codes, scales, block: None })
    }

    fn fp8_tensors(&self, spec: &LinearSpec, codes: String) -> Result<NarrowTensors> {
        self.check(&codes, &spec.weight_shape())?;
        let names = SCALE_SUFFIXES.map(|suffix| format!("{codes}{suffix}"));
        let Some((scales, shape)) = names.iter().find_map(|name| Some((name.clone(), self.shape(name)?))) else {
            return Err(self.fault(format!("`{codes}` is FP8, and its scales `{}` are missing", names[0])));
        };
        let sizes = [spec.stored_outputs(), spec.inputs];
        let grid = match shape.strip_prefix(&spec.for_each_matrix(&[])[..]) {
            Some([]) => Some([1, 1]),
            Some(&[rows]) => Some([rows, 1]),
            Some(&[rows, columns]) => Some([rows, columns]),
            _ => None,
        };
        let even_block = grid.map(|grid| [0, 1].map(|axis| sizes[axis] / grid[axis].max(1)));
        let gives_grid = |block: &[usize; 2]| Some([0, 1].map(|axis| sizes[axis].div_ceil(block[axis].max(1)))) == grid;
        let block = [self.quantization.block, even_block].into_iter().flatten().find(gives_grid);
        match block {
            Some(block) if !block.contains(&0) => Ok(NarrowTensors { codes, scales, block: Some(block) }),
            _ => Err(self.fault(format!("`{scales}` has the shape {shape:?}, which fits no blocks of {sizes:?}"))),
        }
    }

    /// The tensors of a narrow matrix, and of an adapter's copy of it, that are read as bytes and not as floats.
    pub fn coded_tensors(&self, spec: &LinearSpec) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for matrix in [spec].into_iter().chain(self.replacement(spec)) {
            let Some(NarrowTensors { codes, scales, .. }) = self.narrow_tensors(matrix)? else { continue };
            names.push(codes);
            if self.holds_exponents(&scales) {
                names.push(scales);
            }
        }
        Ok(names)
    }

    fn holds_exponents(&self, name: &str) -> bool {
        self.dtype(name).is_some_and(|dtype| EXPONENTS.contains(&dtype))
    }

    pub(super) fn narrow_matrix(&self, spec: &LinearSpec, tensors: &NarrowTensors) -> Result<NarrowMatrix> {
        let share = Share::of(spec);
        let rows = |name: &str, row_bytes| -> Result<_> {
            Ok(RawRows { bytes: self.bytes(name, share)?, row_bytes, slice: spec.slice })
        };
        let inputs = spec.inputs;
        let Some([block_rows, block_columns]) = tensors.block else {
            let format = Narrow::Mxfp4;
            let scales = Scales::OfEachRow(rows(&tensors.scales, format.scale_bytes(inputs))?);
            return Ok(NarrowMatrix {
                format,
                inputs,
                codes: rows(&tensors.codes, format.code_bytes(inputs))?,
                scales,
            });
        };
        let count = spec.stored_outputs().div_ceil(block_rows) * inputs.div_ceil(block_columns);
        let values = if self.holds_exponents(&tensors.scales) {
            let mut exponents = vec![0; count];
            self.bytes(&tensors.scales, share)?.read(0, &mut exponents).map_err(tokenmill_kernels::Error::from)?;
            exponents.into_iter().map(power_of_two).collect()
        } else {
            self.matrix(&tensors.scales, share, 1, count)?.to_f32()?
        };
        // One scale for a whole row may as well cover its padding.
        let group = if block_columns < inputs { block_columns } else { inputs.next_multiple_of(Narrow::GROUP_STEP) };
        let scales = Scales::OfBlocks { values, block_rows };
        Ok(NarrowMatrix { format: Narrow::Fp8 { group }, inputs, codes: rows(&tensors.codes, inputs)?, scales })
    }
}

pub(super) struct NarrowMatrix {
    format: Narrow,
    inputs: usize,
    codes: RawRows,
    scales: Scales,
}

enum Scales {
    OfEachRow(RawRows),
    OfBlocks { values: Vec<f32>, block_rows: usize },
}

impl NarrowRows for NarrowMatrix {
    fn format(&self) -> Narrow {
        self.format
    }

    fn read_narrow(&self, rows: Range<usize>, codes: &mut [u8], scales: &mut [u8]) -> io::Result<()> {
        match &self.scales {
            Scales::OfEachRow(stored) => stored.read(rows.clone(), scales)?,
            Scales::OfBlocks { values, block_rows } => {
                let row_bytes = self.format.scale_bytes(self.inputs);
                let values: &[u8] = bytemuck::cast_slice(values);
                for (row, scales) in rows.clone().zip(scales.chunks_mut(row_bytes)) {
                    scales.copy_from_slice(&values[self.codes.stored_row(row) / block_rows * row_bytes..][..row_bytes]);
                }
            }
        }
        self.codes.read(rows, codes)
    }
}

impl StoredRows for NarrowMatrix {
    fn float(&self) -> Float {
        Float::F32
    }

    fn narrow(&self) -> Option<&dyn NarrowRows> {
        Some(self)
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let mut codes = vec![0; self.format.code_bytes(self.inputs)];
        let mut scales = vec![0; self.format.scale_bytes(self.inputs)];
        let mut values = vec![0.0; self.inputs];
        for (row, bytes) in rows.zip(bytes.chunks_mut(size_of_val(&values[..]))) {
            self.read_narrow(row..row + 1, &mut codes, &mut scales)?;
            self.format.widen_row(&codes, &scales, &mut values);
            bytes.copy_from_slice(bytemuck::cast_slice(&values));
        }
        Ok(())
    }
}
