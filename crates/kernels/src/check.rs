//! The shape checks of [`Device`]'s operations, a function for each. They return the shape of the result.
//!
//! Every device calls them first, and the contracts of its `unsafe` code rest on them.

use crate::error::ensure;
use crate::{
    Attention, DeltaInputs, DeltaRule, DeltaShape, Device, HeadSteps, HeadsShape, Input, MatrixLayout, Norm, NormShape,
    Pick, Precision, Result, Router, RoutesShape, Routing, ScoreTerms, TensorShape,
};

pub fn load_norm(norm: &Norm) -> Result<NormShape> {
    let width = norm.weight.len();
    ensure!("load_norm", width > 0, "the weight is empty");
    if let Some(bias) = &norm.bias {
        ensure!("load_norm", bias.len() == width, "{} biases for {width} weights", bias.len());
    }
    Ok(NormShape { width })
}

pub fn load_delta_rule(rule: &DeltaRule) -> Result<DeltaShape> {
    const OPERATION: &str = "load_delta_rule";
    const MAX_SIZE: usize = 1 << 12;
    let shape = rule.shape;
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps } = shape;
    let is_usable = [key_heads, value_heads, key_dim, value_dim, taps].iter().all(|size| (1..=MAX_SIZE).contains(size));
    ensure!(OPERATION, is_usable && value_heads.is_multiple_of(key_heads), "{shape:?} has no usable sizes");
    let found =
        [rule.convolution.len(), rule.decay_rates.len(), rule.time_step_bias.len(), load_norm(&rule.norm)?.width];
    let expected = [shape.channels() * taps, value_heads, value_heads, value_dim];
    ensure!(OPERATION, found == expected, "parameters of the sizes {found:?} for {shape:?}");
    Ok(shape)
}

pub fn upload(values: &[f32], width: usize) -> Result<TensorShape> {
    let count = values.len();
    ensure!("upload", count > 0 && count.is_multiple_of(width), "{count} values make no rows of {width}");
    Ok(TensorShape { rows: count / width, width, precision: Precision::F32 })
}

pub fn gather<D: Device>(tensor: &D::Tensor, rows: &[u32]) -> Result<TensorShape> {
    let shape = f32_input("gather", Input::<D>::plain(tensor))?;
    ensure!("gather", !rows.is_empty(), "no rows are named");
    rows_exist("gather", shape, rows)?;
    Ok(TensorShape { rows: rows.len(), ..shape })
}

pub fn look_up<D: Device>(table: &D::Table, rows: &[u32], sum: Option<&D::Tensor>) -> Result<TensorShape> {
    let shape = TensorShape { rows: rows.len(), width: table.as_ref().width, precision: Precision::F32 };
    ensure!("look_up", shape.rows > 0 && shape.width > 0, "{shape:?} is empty");
    rows_exist("look_up", *table.as_ref(), rows)?;
    if let Some(sum) = sum {
        ensure!("look_up", shape == *sum.as_ref(), "cannot add {shape:?} to {:?}", sum.as_ref());
    }
    Ok(shape)
}

pub fn zeros_like<D: Device>(tensor: &D::Tensor) -> Result<TensorShape> {
    f32_input("zeros_like", Input::<D>::plain(tensor))
}

pub fn scale<D: Device>(tensor: &D::Tensor) -> Result<TensorShape> {
    f32_input("scale", Input::<D>::plain(tensor))
}

pub fn norm<D: Device>(device: &D, input: Input<'_, D>, precision: Precision) -> Result<TensorShape> {
    let is_usable = [Precision::F32, device.precision()].contains(&precision);
    ensure!("norm", is_usable, "this device has no tensors in {precision:?}");
    Ok(TensorShape { precision, ..f32_input("norm", input)? })
}

pub fn add_norm<D: Device>(tensor: &D::Tensor, norm: &D::Norm, residual: &D::Tensor) -> Result<TensorShape> {
    let shape = f32_input("add_norm", Input::<D> { tensor, norm: Some(norm) })?;
    ensure!("add_norm", shape == *residual.as_ref(), "cannot add {shape:?} to {:?}", residual.as_ref());
    Ok(shape)
}

pub fn linear<D: Device>(device: &D, input: Input<'_, D>, matrix: &D::Matrix) -> Result<TensorShape> {
    plain_product("linear", device, input, matrix)
}

pub fn linear_add<D: Device>(
    device: &D,
    input: Input<'_, D>,
    matrix: &D::Matrix,
    residual: &D::Tensor,
) -> Result<TensorShape> {
    let shape = plain_product("linear_add", device, input, matrix)?;
    ensure!("linear_add", shape == *residual.as_ref(), "cannot add {shape:?} to {:?}", residual.as_ref());
    Ok(shape)
}

pub fn linear_activation<D: Device>(device: &D, input: Input<'_, D>, matrix: &D::Matrix) -> Result<TensorShape> {
    const OPERATION: &str = "linear_activation";
    match product(OPERATION, device, input, matrix)? {
        MatrixLayout::Plain { outputs } | MatrixLayout::Gated { outputs } => {
            Ok(TensorShape { rows: input.shape().rows, width: *outputs, precision: device.precision() })
        }
        other => wrong_layout(OPERATION, other),
    }
}

pub fn linear_gate<D: Device>(
    device: &D,
    input: Input<'_, D>,
    matrix: &D::Matrix,
    values: &D::Tensor,
) -> Result<TensorShape> {
    let wide = plain_product("linear_gate", device, input, matrix)?;
    let shape = TensorShape { precision: device.precision(), ..wide };
    ensure!("linear_gate", [wide, shape].contains(values.as_ref()), "{shape:?} cannot gate {:?}", values.as_ref());
    Ok(shape)
}

/// The shape of the logits.
pub fn route<D: Device>(logits: &D::Tensor, router: &Router<'_, D>) -> Result<RoutesShape> {
    const OPERATION: &str = "route";
    let shape = f32_input(OPERATION, Input::<D>::plain(logits))?;
    let experts = shape.width;
    let Routing { top_k, groups, top_groups, .. } = router.routing;
    let has_groups = experts.is_multiple_of(groups) && (1..=groups).contains(&top_groups);
    let is_usable = has_groups && (1..=experts / groups * top_groups).contains(&top_k);
    ensure!(OPERATION, is_usable, "{:?} cannot choose among {experts} experts", router.routing);
    for parameter in [router.choice_bias, router.expert_scales].into_iter().flatten() {
        f32_shape::<D>(OPERATION, parameter, 1, experts)?;
    }
    let rows = shape.rows;
    ensure!(
        OPERATION,
        i32::try_from(rows.saturating_mul(top_k)).is_ok(),
        "{rows} rows of {top_k} choices are too many"
    );
    Ok(RoutesShape { rows, top_k, experts })
}

pub fn experts_activation<D: Device>(
    device: &D,
    input: Input<'_, D>,
    routes: &RoutesShape,
    experts: &[D::Matrix],
) -> Result<TensorShape> {
    const OPERATION: &str = "experts_activation";
    let shape = linear_activation(device, input, like_experts::<D>(OPERATION, routes, experts)?)?;
    ensure!(OPERATION, shape.rows == routes.rows, "{} rows for the routes of {}", shape.rows, routes.rows);
    Ok(TensorShape { rows: routes.slots(), ..shape })
}

/// The shape of the experts' outputs, before they are added.
pub fn experts_add<D: Device>(
    device: &D,
    activations: &D::Tensor,
    routes: &RoutesShape,
    experts: &[D::Matrix],
    residual: &D::Tensor,
) -> Result<TensorShape> {
    const OPERATION: &str = "experts_add";
    let expert = like_experts::<D>(OPERATION, routes, experts)?;
    let shape = plain_product(OPERATION, device, Input::plain(activations), expert)?;
    ensure!(OPERATION, shape.rows == routes.slots(), "{} rows for {} slots", shape.rows, routes.slots());
    f32_shape::<D>(OPERATION, residual, routes.rows, shape.width)?;
    Ok(shape)
}

/// The shapes of all the matrix's projections up to the last that is run.
pub fn linear_heads<D: Device>(
    device: &D,
    input: Input<'_, D>,
    matrix: &D::Matrix,
    nodes: &D::Nodes,
    first_part: usize,
    steps: &[HeadSteps<'_, D>],
) -> Result<Vec<HeadsShape>> {
    const OPERATION: &str = "linear_heads";
    let layout = product(OPERATION, device, input, matrix)?;
    let &MatrixLayout::Heads { ref part_heads, kv_heads, head_dim } = layout else {
        return wrong_layout(OPERATION, layout);
    };
    let rows = input.shape().rows;
    let nodes = nodes.as_ref();
    ensure!(OPERATION, rows == nodes.count(), "{rows} rows for {} nodes", nodes.count());
    let parts = first_part..first_part.saturating_add(steps.len());
    ensure!(OPERATION, !parts.is_empty() && parts.end <= part_heads.len(), "{layout:?} has no parts {parts:?}");

    for (steps, &heads) in steps.iter().zip(&part_heads[parts.clone()]) {
        if let Some(norm) = steps.norm {
            let width = norm.as_ref().width;
            let fits = width == head_dim || width == heads * head_dim;
            ensure!(OPERATION, fits, "a norm of {width} for {heads} heads of {head_dim}");
        }
        if let Some(rope) = steps.rope {
            let table = f32_input(OPERATION, Input::<D>::plain(rope))?;
            let fits = table.width.is_multiple_of(2) && table.width <= head_dim;
            ensure!(OPERATION, fits, "RoPE of {} for heads of {head_dim}", table.width);
            let depth = nodes.trie().depth();
            ensure!(OPERATION, depth <= table.rows, "RoPE has {} positions, and the trie {depth}", table.rows);
        }
    }
    let precision = device.precision();
    Ok(part_heads[..parts.end].iter().map(|&heads| HeadsShape { rows, heads, kv_heads, head_dim, precision }).collect())
}

pub fn attention<D: Device>(
    device: &D,
    nodes: &D::Nodes,
    [queries, keys, values]: [&D::Heads; 3],
    terms: &ScoreTerms<'_, D>,
    attention: Attention,
) -> Result<TensorShape> {
    const OPERATION: &str = "attention";
    let nodes = nodes.as_ref();
    let queries = *queries.as_ref();
    ensure!(OPERATION, queries.precision == device.precision(), "{queries:?} is from another device");
    ensure!(OPERATION, queries.rows == nodes.count(), "{queries:?} for {} nodes", nodes.count());
    let expected = HeadsShape { rows: nodes.trie().tokens().len(), heads: queries.kv_heads, ..queries };
    for found in [keys.as_ref(), values.as_ref()] {
        ensure!(OPERATION, *found == expected, "expected keys and values of {expected:?}, found {found:?}");
    }
    if let Some(relative) = &terms.relative {
        let distances = relative.bucket_of_distance;
        let fits = distances.len() == 2 * nodes.trie().depth() - 1 && queries.group() == 1 && !attention.is_causal;
        ensure!(OPERATION, fits, "the relative scores do not fit the trie, {queries:?} or {attention:?}");
        let mut tables =
            [relative.keys, relative.queries].into_iter().flatten().map(|table| *table.as_ref()).peekable();
        let buckets = tables.peek().map_or(usize::MAX, |table| table.rows);
        ensure!(OPERATION, distances.iter().all(|&bucket| (bucket as usize) < buckets), "a bucket is past its table");
        for table in tables {
            ensure!(OPERATION, table == HeadsShape { rows: buckets, ..queries }, "{table:?} does not fit {queries:?}");
        }
    }
    if let Some(sinks) = terms.sinks {
        f32_shape::<D>(OPERATION, sinks, 1, queries.heads)?;
    }
    let Attention { scale, soft_cap, window, is_causal } = attention;
    let shares_nodes = || nodes.trie().paths().iter().any(|path| path.shared() > 0);
    ensure!(OPERATION, is_causal || !shares_nodes(), "a node that sees later ones cannot be shared");
    let is_positive = scale > 0.0 && soft_cap.is_none_or(|cap| cap > 0.0) && window != Some(0);
    ensure!(OPERATION, is_positive, "the scale, soft cap and window must be above 0: {attention:?}");
    Ok(TensorShape { rows: queries.rows, width: queries.heads * queries.head_dim, precision: queries.precision })
}

pub fn delta_rule<D: Device>(
    nodes: &D::Nodes,
    inputs: &DeltaInputs<'_, D>,
    rule: &D::DeltaRule,
) -> Result<TensorShape> {
    const OPERATION: &str = "delta_rule";
    let shape = rule.as_ref();
    let rows = nodes.as_ref().trie().tokens().len();
    ensure!(OPERATION, nodes.as_ref().count() == rows, "it needs all of the trie's nodes");
    f32_shape::<D>(OPERATION, inputs.queries, rows, shape.key_width())?;
    f32_shape::<D>(OPERATION, inputs.keys, rows, shape.key_width())?;
    f32_shape::<D>(OPERATION, inputs.betas, rows, shape.value_heads)?;
    f32_shape::<D>(OPERATION, inputs.time_steps, rows, shape.value_heads)?;
    f32_shape::<D>(OPERATION, inputs.values, rows, shape.value_width())
}

/// The shape of the input.
pub fn sum_rows<D: Device>(input: Input<'_, D>, lists: &[Vec<u32>]) -> Result<TensorShape> {
    let shape = f32_input("sum_rows", input)?;
    ensure!("sum_rows", !lists.is_empty(), "there is nothing to sum");
    for rows in lists {
        rows_exist("sum_rows", shape, rows)?;
    }
    Ok(shape)
}

/// The shape of the logits.
pub fn log_probs<D: Device>(
    device: &D,
    input: Input<'_, D>,
    lm_head: &D::Matrix,
    picks: &[Pick],
    top_k: Option<usize>,
) -> Result<TensorShape> {
    const OPERATION: &str = "log_probs";
    let logits = plain_product(OPERATION, device, input, lm_head)?;
    ensure!(OPERATION, !picks.is_empty() && picks.is_sorted(), "the picks are empty or not sorted");
    ensure!(OPERATION, top_k.unwrap_or(0) <= logits.width, "{logits:?} has no {top_k:?} likeliest tokens");
    for pick in picks {
        let exists = (pick.row as usize) < logits.rows && (pick.token as usize) < logits.width;
        ensure!(OPERATION, exists, "{pick:?} is outside {logits:?}");
    }
    Ok(logits)
}

fn f32_input<D: Device>(operation: &'static str, input: Input<'_, D>) -> Result<TensorShape> {
    let shape = input.shape();
    ensure!(operation, shape.precision == Precision::F32, "expected f32, found {shape:?}");
    if let Some(norm) = input.norm {
        ensure!(operation, norm.as_ref().width == shape.width, "{:?} for {shape:?}", norm.as_ref());
    }
    Ok(shape)
}

fn f32_shape<D: Device>(operation: &'static str, tensor: &D::Tensor, rows: usize, width: usize) -> Result<TensorShape> {
    let expected = TensorShape { rows, width, precision: Precision::F32 };
    ensure!(operation, *tensor.as_ref() == expected, "expected {expected:?}, found {:?}", tensor.as_ref());
    Ok(expected)
}

/// The first of the experts, all of which have its shape.
fn like_experts<'a, D: Device>(
    operation: &'static str,
    routes: &RoutesShape,
    experts: &'a [D::Matrix],
) -> Result<&'a D::Matrix> {
    ensure!(operation, experts.len() == routes.experts, "{} experts for routes to {}", experts.len(), routes.experts);
    let first = &experts[0];
    ensure!(operation, experts.iter().all(|expert| expert.as_ref() == first.as_ref()), "the experts' shapes differ");
    Ok(first)
}

fn rows_exist(operation: &'static str, shape: TensorShape, rows: &[u32]) -> Result<()> {
    for &row in rows {
        ensure!(operation, (row as usize) < shape.rows, "{shape:?} has no row {row}");
    }
    Ok(())
}

fn product<'a, D: Device>(
    operation: &'static str,
    device: &D,
    input: Input<'_, D>,
    matrix: &'a D::Matrix,
) -> Result<&'a MatrixLayout> {
    let shape = input.shape();
    let matrix = matrix.as_ref();
    if input.norm.is_some() || shape.precision != device.precision() {
        f32_input(operation, input)?;
    }
    ensure!(operation, matrix.precision == device.precision(), "{matrix:?} is from another device");
    ensure!(operation, shape.width == matrix.inputs, "cannot multiply {shape:?} by {matrix:?}");
    Ok(&matrix.layout)
}

fn plain_product<D: Device>(
    operation: &'static str,
    device: &D,
    input: Input<'_, D>,
    matrix: &D::Matrix,
) -> Result<TensorShape> {
    match product(operation, device, input, matrix)? {
        MatrixLayout::Plain { outputs } => {
            Ok(TensorShape { rows: input.shape().rows, width: *outputs, precision: Precision::F32 })
        }
        other => wrong_layout(operation, other),
    }
}

fn wrong_layout<T>(operation: &'static str, layout: &MatrixLayout) -> Result<T> {
    Err(crate::Error::Shape { operation, cause: format!("it takes no matrix of {layout:?}") })
}
