//! From a call's keywords to its job.

use pyo3::PyResult;
use tokenmill::job::{
    Choice, Convert, Dedup, Embed, EngineOptions, InputOptions, Inspect, Job, LabelOptions, Logprobs, Merge, Mix,
    MixSize, MixSource, Modules, OutputOptions, Pack, Preview, Rank, Report, Score, ScoredPairs, Scores, Select,
    Similarity, TextOptions, Tokenize,
};

use crate::errors::usage_error;
use crate::keywords::Keywords;

/// `data` names what the job reads: its input, its shards or its result.
pub fn build(command: &str, data: Vec<String>, mut keywords: Keywords) -> PyResult<Job> {
    let build = match command {
        "similarity" => similarity,
        "embed" => embed,
        "score" => score,
        "logprobs" => logprobs,
        "tokenize" => tokenize,
        "pack" => pack,
        "select" => select,
        "dedup" => dedup,
        "mix" => mix,
        "convert" => convert,
        "inspect" => inspect,
        "preview" => preview,
        "report" => report,
        "merge" => merge,
        "scored_pairs" => scored_pairs,
        "modules" => modules,
        _ => return Err(usage_error(format!("`{command}` is no job"))),
    };
    let job = build(data, &mut keywords)?;
    keywords.finish(command)?;
    Ok(job)
}

fn similarity(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Similarity::new(input(data, keywords)?, text(keywords)?);
    job.engine = engine(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.max_length = keywords.value("max_length")?.unwrap_or(job.max_length);
    job.exclude_last_token = keywords.switch("exclude_last_token")?;
    Ok(job.into())
}

fn embed(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Embed::new(input(data, keywords)?, text(keywords)?);
    job.engine = engine(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.max_length = keywords.value("max_length")?.unwrap_or(job.max_length);
    job.overflow = keywords.choice("overflow")?;
    job.labels = keywords.columns("labels")?;
    job.layers = keywords.joined("layers")?;
    job.pool = keywords.choice("pool")?;
    Ok(job.into())
}

fn score(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Score::new(input(data, keywords)?, text(keywords)?);
    job.engine = engine(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.max_length = keywords.value("max_length")?;
    job.overflow = keywords.choice("overflow")?;
    job.tokens = keywords.words("tokens")?;
    job.read_at = keywords.choice("read_at")?.unwrap_or(job.read_at);
    job.layers = keywords.choice("layers")?.unwrap_or(job.layers);
    job.group_by = keywords.value("group_by")?;
    Ok(job.into())
}

fn logprobs(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Logprobs::new(input(data, keywords)?, text(keywords)?);
    job.engine = engine(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.max_length = keywords.value("max_length")?;
    job.overflow = keywords.choice("overflow")?.unwrap_or(job.overflow);
    job.train_on = keywords.choice("train_on")?;
    job.per_token = keywords.switch("per_token")?;
    job.top_k = keywords.value("top_k")?;
    job.ifd = keywords.switch("ifd")?;
    job.group_by = keywords.value("group_by")?;
    Ok(job.into())
}

fn tokenize(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Tokenize::new(input(data, keywords)?, text(keywords)?);
    job.labels = labels(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.max_length = keywords.value("max_length")?;
    job.pad = keywords.switch("pad")?;
    job.pad_token = keywords.value("pad_token")?;
    job.with_text = keywords.switch("with_text")?;
    Ok(job.into())
}

fn pack(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Pack::new(input(data, keywords)?, text(keywords)?, required("seq_len", keywords.value("seq_len")?)?);
    job.labels = labels(keywords)?;
    job.output = output(keywords)?;
    job.strategy = keywords.choice("strategy")?;
    job.responses = keywords.choice("responses")?.unwrap_or(job.responses);
    job.no_pad = keywords.switch("no_pad")?;
    job.pad_token = keywords.value("pad_token")?;
    Ok(job.into())
}

fn select(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Select::new(input(data, keywords)?, choice(keywords)?);
    job.with_scores = keywords.switch("with_scores")?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    Ok(job.into())
}

fn dedup(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Dedup::new(input(data, keywords)?);
    job.near = keywords.value("near")?;
    let config = keywords.value("against_config")?;
    let split = keywords.value("against_split")?;
    for data in keywords.list("against")? {
        let mut test_set = InputOptions::new([data]);
        test_set.config.clone_from(&config);
        test_set.split.clone_from(&split);
        job.against.push(test_set);
    }
    job.against_names = keywords.list("against_names")?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    Ok(job.into())
}

fn mix(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let input = input(data, keywords)?;
    let mut job = Mix::new(MixSource::each_of(&input));
    for (source, name) in job.sources.iter_mut().zip(keywords.list("names")?) {
        source.name = name;
    }
    job.seed = input.seed;
    job.weights = keywords.values("weights")?;
    job.size = match (keywords.value("rows")?, keywords.value("tokens")?) {
        (None, None) => MixSize::All,
        (Some(rows), None) => MixSize::Rows(rows),
        (None, Some(tokens)) => MixSize::Tokens(tokens),
        _ => return Err(usage_error("give only one of `rows` and `tokens`")),
    };
    job.holdout = keywords.value("holdout")?;
    job.text = text(keywords)?;
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    Ok(job.into())
}

fn convert(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Convert::new(input(data, keywords)?);
    job.output = output(keywords)?;
    job.keep = keywords.columns("keep")?;
    job.system = keywords.value("system")?;
    Ok(job.into())
}

fn inspect(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Inspect::new(input(data, keywords)?);
    job.text = text(keywords)?;
    Ok(job.into())
}

fn preview(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Preview::new(input(data, keywords)?, text(keywords)?);
    job.labels = labels(keywords)?;
    job.max_length = keywords.value("max_length")?;
    Ok(job.into())
}

fn report(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let [result] = &data[..] else { return Err(usage_error("a report is about one result")) };
    let mut job = Report::new(result);
    job.out = keywords.path("out")?;
    job.overwrite = keywords.switch("overwrite")?;
    job.data = keywords.list("data")?;
    Ok(job.into())
}

fn merge(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Merge::new(data);
    job.output = output(keywords)?;
    Ok(job.into())
}

fn scored_pairs(data: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = ScoredPairs::new(input(data, keywords)?, required::<String>("meta", keywords.value("meta")?)?);
    job.tokenizer = keywords.value("tokenizer")?;
    job.chat_template = keywords.value("chat_template")?;
    Ok(job.into())
}

fn modules(_: Vec<String>, keywords: &mut Keywords) -> PyResult<Job> {
    let mut job = Modules::new(required::<String>("model", keywords.value("model")?)?);
    job.model_revision = keywords.value("model_revision")?;
    job.model_config = keywords.value("model_config")?;
    job.format = keywords.choice("format")?.unwrap_or(job.format);
    Ok(job.into())
}

fn input(data: Vec<String>, keywords: &mut Keywords) -> PyResult<InputOptions> {
    let mut options = InputOptions::new(data);
    options.config = keywords.value("config")?;
    options.split = keywords.value("split")?;
    options.revision = keywords.value("revision")?;
    options.layout = keywords.choice("layout")?;
    options.column = keywords.mapping("column")?;
    options.role = keywords.mapping("role")?;
    options.filters = keywords.mapping("where")?;
    options.indices = keywords.path("indices")?;
    options.sample = keywords.value("sample")?;
    options.seed = keywords.value("seed")?.unwrap_or(options.seed);
    options.limit = keywords.value("limit")?;
    options.shard = keywords.value("shard")?;
    options.skip_bad_rows = keywords.switch("skip_bad_rows")?;
    options.max_row_bytes = keywords.value("max_row_bytes")?.unwrap_or(options.max_row_bytes);
    Ok(options)
}

fn text(keywords: &mut Keywords) -> PyResult<TextOptions> {
    let mut options = TextOptions::default();
    options.model = keywords.value("model")?;
    options.model_revision = keywords.value("model_revision")?;
    options.tokenizer = keywords.value("tokenizer")?;
    options.chat_template = keywords.value("chat_template")?;
    options.template_arg = keywords.mapping("template_arg")?;
    options.system = keywords.value("system")?;
    options.bos = keywords.choice("bos")?.unwrap_or(options.bos);
    options.no_eos = keywords.switch("no_eos")?;
    options.date = keywords.value("date")?;
    Ok(options)
}

fn labels(keywords: &mut Keywords) -> PyResult<LabelOptions> {
    let mut options = LabelOptions::default();
    options.train_on = keywords.choice("train_on")?.unwrap_or(options.train_on);
    options.overflow = keywords.choice("overflow")?.unwrap_or(options.overflow);
    Ok(options)
}

fn engine(keywords: &mut Keywords) -> PyResult<EngineOptions> {
    let mut options = EngineOptions::default();
    options.engine = keywords.choice("engine")?.unwrap_or(options.engine);
    options.also = keywords.choices("also")?;
    options.model_config = keywords.value("model_config")?;
    options.dtype = keywords.choice("dtype")?.unwrap_or(options.dtype);
    options.device = keywords.value("device")?.unwrap_or(options.device);
    options.weight_memory = keywords.value::<bytesize::ByteSize>("weight_memory")?.map(|size| size.as_u64());
    Ok(options)
}

fn output(keywords: &mut Keywords) -> PyResult<OutputOptions> {
    let mut options = OutputOptions::default();
    options.out = keywords.path("out")?;
    options.overwrite = keywords.switch("overwrite")?;
    Ok(options)
}

fn choice(keywords: &mut Keywords) -> PyResult<Choice> {
    let mut choice = Choice::new(keywords.paths("scores")?.iter().map(|word| Scores::parse(word)));
    choice.scores.extend(keywords.mapping("named_scores")?.into_iter().map(|(name, path)| Scores::named(name, path)));
    choice.condition = keywords.value("if_")?;
    choice.by = keywords.value("by")?;
    if let Some(responses) = keywords.choice("responses")? {
        choice.pick_responses(responses);
    }
    choice.lower_is_better = keywords.switch("lower_is_better")?;
    choice.drop_swapped = keywords.switch("drop_swapped")?;
    choice.min = keywords.value("min")?;
    choice.max = keywords.value("max")?;
    choice.min_margin = keywords.value("min_margin")?;
    let lowest = keywords.value("lowest")?;
    let highest = keywords.value("highest")?;
    let around = keywords.value("around")?;
    let count = keywords.value("count")?;
    choice.rank = match (lowest, highest, around, count) {
        (None, None, None, None) => Rank::All,
        (Some(amount), None, None, None) => Rank::Lowest(amount),
        (None, Some(amount), None, None) => Rank::Highest(amount),
        (None, None, Some(quantile), Some(amount)) => Rank::Around(quantile, amount),
        _ => return Err(usage_error("give only one of `lowest`, `highest`, and `around` with `count`")),
    };
    Ok(choice)
}

fn required<T>(name: &str, value: Option<T>) -> PyResult<T> {
    value.ok_or_else(|| usage_error(format!("`{name}` is required")))
}
