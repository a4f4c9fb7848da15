//! Serving a batch's reads as the forward pass reaches their layers. Nothing waits for the device until the end.

use std::collections::BTreeMap;
use std::ops::Range;

use tokenmill_kernels::{Device, Input, Logits, Nodes, Pick};

use crate::batch::Part;
use crate::profile::{self, Timeline, Work};
use crate::sequence::Reduction;
use crate::{Batch, Result};

/// For each sequence, the values of each of its reads.
pub type Readings = Vec<Vec<Vec<f64>>>;

/// What lies between the residual stream and a read.
pub(crate) struct FinalLayers<'a, D: Device> {
    pub norm: Option<&'a D::Norm>,
    pub lm_head: Option<&'a D::Matrix>,
    pub logits: Logits,
}

/// What a read is of. Reads of one source at one depth are one operation of the device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    States { is_normed: bool },
    Vocabulary,
}

/// One read of one sequence.
struct Request<'a> {
    sequence: usize,
    read: usize,
    reduction: &'a Reduction,
    nodes: &'a [u32],
    /// The token after each node.
    next_tokens: &'a [u32],
}

impl Request<'_> {
    /// Where its values will lie.
    fn share(&self, ranges: Vec<Range<usize>>) -> Share {
        Share { sequence: self.sequence, read: self.read, ranges }
    }

    fn picks(&self, nodes: &Nodes) -> Vec<Pick> {
        let rows = rows_of(nodes, self.nodes).into_iter();
        match self.reduction {
            Reduction::NextTokenLogProbs => {
                rows.zip(self.next_tokens).map(|(row, &token)| Pick { row, token }).collect()
            }
            Reduction::LogProbsOf(tokens) => {
                rows.flat_map(|row| tokens.iter().map(move |&token| Pick { row, token })).collect()
            }
            _ => Vec::new(),
        }
    }

    /// How many of a row's likeliest tokens it needs, if it needs more than picks.
    fn top_k(&self) -> Option<usize> {
        match *self.reduction {
            Reduction::Entropy => Some(0),
            Reduction::Likeliest(count) => Some(count),
            _ => None,
        }
    }
}

/// A reduction that the device has been given.
pub(crate) struct Started<D: Device> {
    values: D::Values,
    shares: Vec<Share>,
}

struct Share {
    sequence: usize,
    read: usize,
    ranges: Vec<Range<usize>>,
}

pub(crate) struct ReadOuts<'a, D: Device> {
    part: &'a Part,
    /// By the number of layers before them.
    requests: BTreeMap<(usize, Source), Vec<Request<'a>>>,
    /// How many layers the deepest read needs.
    pub depth: usize,
    pub started: Vec<Started<D>>,
}

impl<'a, D: Device> ReadOuts<'a, D> {
    pub fn new(batch: &'a Batch<'a>, part: &'a Part, layer_count: usize) -> Self {
        let mut requests: BTreeMap<_, Vec<Request>> = BTreeMap::new();
        for (in_trie, &index) in part.sequences.iter().enumerate() {
            let sequence = batch.sequences[index];
            for (read_index, read) in sequence.reads.iter().enumerate() {
                let source = match read.reduction {
                    Reduction::Sum | Reduction::Each => Source::States { is_normed: read.is_normed },
                    Reduction::Head => unreachable!("a job applies a checkpoint's reward head itself"),
                    _ => Source::Vocabulary,
                };
                requests.entry((read.depth.unwrap_or(layer_count), source)).or_default().push(Request {
                    sequence: index,
                    read: read_index,
                    reduction: &read.reduction,
                    nodes: &part.trie.nodes_of(in_trie)[read.positions.clone()],
                    next_tokens: &sequence.tokens[read.positions.start + 1..],
                });
            }
        }
        let depth = requests.keys().map(|&(depth, _)| depth).max().unwrap_or(0);
        Self { part, requests, depth, started: Vec::new() }
    }

    pub fn needs_lm_head(&self, depth: usize) -> bool {
        self.requests.contains_key(&(depth, Source::Vocabulary))
    }

    /// The nodes that are read after this many layers or more.
    pub fn nodes_from(&self, least_depth: usize) -> Result<Nodes> {
        let deep = self.requests.iter().filter(|((depth, _), _)| *depth >= least_depth);
        self.nodes_of(deep.flat_map(|(_, requests)| requests))
    }

    fn nodes_of<'b>(&self, requests: impl IntoIterator<Item = &'b Request<'b>>) -> Result<Nodes> {
        Ok(Nodes::some(&self.part.trie, requests.into_iter().flat_map(|request| request.nodes).copied().collect())?)
    }

    /// Starts the reads of `x`, the residual stream after `depth` layers, whose rows are `nodes`.
    pub fn start(
        &mut self,
        device: &mut D,
        timeline: &mut Timeline,
        final_layers: &FinalLayers<'_, D>,
        depth: usize,
        x: &D::Tensor,
        nodes: &Nodes,
    ) -> Result<()> {
        for (is_normed, norm) in [(true, final_layers.norm), (false, None)] {
            if let Some(requests) = self.requests.get(&(depth, Source::States { is_normed })) {
                self.started.push(start_sums(device, timeline, requests, Input { tensor: x, norm }, nodes)?);
            }
        }
        if let Some(requests) = self.requests.get(&(depth, Source::Vocabulary)) {
            // The LM head is costly, so it runs on no row that is here only for another read.
            let own_nodes = self.nodes_of(requests)?;
            let started = if own_nodes.count() == nodes.count() {
                start_log_probs(device, timeline, final_layers, requests, x, nodes)?
            } else {
                let own_rows = device.gather(x, &rows_of(nodes, own_nodes.ids()))?;
                start_log_probs(device, timeline, final_layers, requests, &own_rows, &own_nodes)?
            };
            self.started.push(started);
        }
        Ok(())
    }
}

impl<D: Device> Started<D> {
    /// Waits for the device, and gives each read its values.
    pub fn finish(self, readings: &mut Readings) -> Result<()> {
        let values = D::read(self.values)?;
        for Share { sequence, read, ranges } in self.shares {
            readings[sequence][read] = Vec::from_iter(ranges.into_iter().map(|range| &values[range])).concat();
        }
        Ok(())
    }
}

fn start_sums<D: Device>(
    device: &mut D,
    timeline: &mut Timeline,
    requests: &[Request],
    input: Input<'_, D>,
    nodes: &Nodes,
) -> Result<Started<D>> {
    let width = input.shape().width;
    let mut lists = Vec::new();
    let mut shares = Vec::new();
    for request in requests {
        let first = lists.len();
        let rows = rows_of(nodes, request.nodes);
        match request.reduction {
            Reduction::Each => lists.extend(rows.into_iter().map(|row| vec![row])),
            _ => lists.push(rows),
        }
        let values = first * width..lists.len() * width;
        shares.push(request.share(vec![values]));
    }
    let values = timeline.time(Work::ReadOut, 0.0, || device.sum_rows(input, &lists))?;
    Ok(Started { values, shares })
}

fn start_log_probs<D: Device>(
    device: &mut D,
    timeline: &mut Timeline,
    final_layers: &FinalLayers<'_, D>,
    requests: &[Request],
    x: &D::Tensor,
    nodes: &Nodes,
) -> Result<Started<D>> {
    let mut picks: Vec<Pick> = requests.iter().flat_map(|request| request.picks(nodes)).collect();
    if picks.is_empty() {
        // A device takes at least one.
        picks.push(Pick { row: 0, token: 0 });
    }
    picks.sort_unstable();
    picks.dedup();
    let top_k = requests.iter().filter_map(Request::top_k).max();

    let FinalLayers { norm, lm_head, logits } = *final_layers;
    let lm_head = lm_head.expect("a job that reads log-probabilities has loaded the LM head");
    let flops = profile::product_flops(nodes.count(), lm_head.as_ref());
    let input = Input { tensor: x, norm };
    let values = timeline.time(Work::Vocabulary, flops, || device.log_probs(input, lm_head, logits, &picks, top_k))?;

    let share = |request: &Request| {
        let rows = rows_of(nodes, request.nodes).into_iter();
        let entropies = rows.map(|row| picks.len() + row as usize * (1 + 2 * top_k.unwrap_or(0)));
        let own_picks = request.picks(nodes).into_iter().map(|pick| picks.partition_point(|other| *other < pick));
        request.share(match request.reduction {
            Reduction::Entropy => entropies.map(|at| at..at + 1).collect(),
            Reduction::Likeliest(count) => entropies.map(|at| at + 1..at + 1 + 2 * count).collect(),
            _ => own_picks.map(|at| at..at + 1).collect(),
        })
    };
    Ok(Started { values, shares: requests.iter().map(share).collect() })
}

fn rows_of(nodes: &Nodes, wanted: &[u32]) -> Vec<u32> {
    wanted.iter().map(|&node| nodes.row_of(node).expect("each node that is read is computed")).collect()
}
