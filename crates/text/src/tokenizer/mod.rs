//! A model's `tokenizer.json`, as the `tokenizers` library reads it.
//!
//! Version 0.23 of that library defines the ids and offsets, and is slow. Each text goes to a fast encoder first, and to
//! 0.23 only where that has no sure answer.

mod bpe;
mod bytes;
mod class_defaults;
mod composed;
mod file;
mod frames;
mod library;
mod offsets;
mod settings;
mod spellings;
#[cfg(test)]
mod tests;
mod unicode;
mod vocabulary;
mod word_piece;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, MatchKind};
use bpe::Bpe;
use file::{File, special};
pub use frames::Frame;
use library::Library;
use offsets::Aligner;
pub use settings::Settings;
pub(crate) use settings::templates_in;
use spellings::Spellings;
use tokenmill_hub::Repo;
use tokenmill_record::Fault;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

/// The bytes of the text that each token stands for.
pub type Offsets = Vec<Range<usize>>;

pub struct Tokenizer {
    pub name: String,
    pub settings: Settings,
    fast: Option<Fast>,
    spellings: Spellings,
    aligner: Aligner,
    /// Built from `json` when a text first needs it.
    exact: OnceLock<Result<tokenizers_exact::Tokenizer, String>>,
    json: String,
    /// That part of it, which can be read without the vocabulary.
    post_processor: String,
    /// A hash of the special tokens that the files name.
    named_tokens: u64,
    special_tokens: AhoCorasick,
    /// What the post-processor puts before and after a text.
    pub(crate) prefix: Vec<u32>,
    pub(crate) suffix: Vec<u32>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// What stands for text that it has no other token for.
    pub unknown: Option<u32>,
    /// The ids of the `extra` tokens that the vocabulary lacked.
    pub added: Vec<u32>,
}

enum Fast {
    Bpe(Box<Bpe>),
    Library(Box<Library>),
}

impl Fast {
    fn new(file: File) -> Option<Self> {
        if frames::can_frame(&file)
            && let Some(bpe) = Bpe::new(&file)
        {
            return Some(Self::Bpe(bpe.into()));
        }
        Some(Self::Library(Library::new(file)?.into()))
    }

    fn encode(&self, text: &str) -> Option<Vec<u32>> {
        match self {
            Self::Bpe(bpe) => bpe.encode(text),
            Self::Library(library) => library.encode(text),
        }
    }
}

impl Tokenizer {
    /// `extra` are special tokens to add, after a pad token if there is none, as transformers would number them.
    pub fn load(repo: &Repo, extra: &[&str]) -> Result<Self> {
        let place = format!("tokenizer.json of {}", repo.name());
        let mut settings = Settings::load(repo)?;
        let json = match repo.read_optional("tokenizer.json")? {
            None => word_piece::tokenizer_json(repo, &settings)?,
            found => found,
        };
        let Some(json) = json else {
            let remedy = "Name one with `--tokenizer`, or write it with transformers' `save_pretrained`";
            return Err(Error::file(repo.name(), format!("it has no tokenizer.json. {remedy}")));
        };
        let mut file: File = serde_json::from_str(&json).map_err(|error| Error::file(&place, error))?;
        let named_tokens = xxh3_64(format!("{:?}", settings.tokens).as_bytes());
        let own_count = file.added_tokens().count();
        // A default that the vocabulary lacks would have no row in the model.
        for (name, token) in std::mem::take(&mut settings.default_tokens) {
            if file.added_tokens().any(|added| added.text == token) || file.vocabulary().any(|(text, _)| text == token)
            {
                settings.other_tokens.push(special(&token));
                settings.tokens.insert(name, token);
            }
        }
        let had_dropout = file.remove_dropout();
        let matches_otherwise = file.match_tokens_like(&settings.listed_tokens);
        file.add_tokens(&[&settings.listed_tokens[..], &settings.other_tokens].concat());
        let mut added = Vec::new();
        if !extra.is_empty() {
            let pad = settings.token("pad_token").is_none().then_some(&"<|padding|>");
            added = file.add_tokens(&Vec::from_iter(pad.into_iter().chain(extra).map(|text| special(text))));
        }
        let mut rewritten = None;
        if had_dropout || matches_otherwise || !extra.is_empty() || file.added_tokens().count() > own_count {
            rewritten = Some(file.rewritten(&json).map_err(|error| Error::file(&place, error))?);
        }
        let specials = file.added_tokens().filter(|token| token.is_special && !token.text.is_empty());
        let special_tokens =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(specials.map(|token| token.text));
        if let Some(token) = frames::unlisted_token(&file.parts["post_processor"]) {
            return Err(Error::file(&place, format!("its post-processor adds {token:?}, but gives no id for it")));
        }
        let mut tokenizer = Self {
            name: repo.name().into(),
            special_tokens: special_tokens.map_err(|error| Error::file(&place, error))?,
            spellings: Spellings::new(&file).ok_or_else(|| Error::file(&place, "it has no sound vocabulary"))?,
            aligner: Aligner::new(&file),
            post_processor: file.parts["post_processor"].to_string(),
            unknown: file.unknown_id(),
            fast: Fast::new(file),
            exact: OnceLock::new(),
            json: rewritten.unwrap_or(json),
            named_tokens,
            settings,
            added,
            prefix: Vec::new(),
            suffix: Vec::new(),
            bos: None,
            eos: None,
        };
        (tokenizer.prefix, tokenizer.suffix) = tokenizer.wrapping().map_err(|fault| Error::file(&place, fault))?;
        tokenizer.bos = tokenizer.named("bos_token").or(tokenizer.prefix.first().copied());
        tokenizer.eos = tokenizer.named("eos_token");
        Ok(tokenizer)
    }

    /// The ids of a text, with nothing added around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Fault> {
        match self.fast.as_ref().and_then(|fast| fast.encode(text)) {
            Some(ids) => Ok(ids),
            None => Ok(self.exact()?.encode_fast(text, false).map_err(Fault::new)?.get_ids().into()),
        }
    }

    pub fn encode_with_offsets(&self, text: &str) -> Result<(Vec<u32>, Offsets), Fault> {
        if let Some(encoded) = self.encode_fast_with_offsets(text) {
            return Ok(encoded);
        }
        let exact = self.exact()?;
        // The post-processor is passed by, since all it would do here is trim spaces off the offsets.
        let normalized = exact.get_added_vocabulary().extract_and_normalize(exact.get_normalizer(), text);
        let encoding = tokenize(exact, normalized).map_err(Fault::new)?;
        Ok((encoding.get_ids().into(), encoding.get_offsets().iter().map(|&(start, end)| start..end).collect()))
    }

    fn encode_fast_with_offsets(&self, text: &str) -> Option<(Vec<u32>, Offsets)> {
        let ids = self.fast.as_ref()?.encode(text)?;
        let offsets = self.aligner.offsets(&self.spellings, text, &ids)?;
        Some((ids, offsets))
    }

    /// The id of a text that is one token.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        match self.encode(token).ok()?[..] {
            [id] => Some(id),
            _ => self.exact().ok()?.token_to_id(token),
        }
    }

    /// The token that `tokenizer_config.json` names, such as `pad_token`.
    pub fn named(&self, name: &str) -> Option<u32> {
        self.id_of(self.settings.token(name)?)
    }

    pub fn has_id(&self, id: u32) -> bool {
        self.spellings.get(id).is_some()
    }

    /// How a token is shown apart from any text.
    pub fn spelling(&self, id: u32) -> String {
        String::from_utf8_lossy(self.spellings.get(id).unwrap_or_default()).into_owned()
    }

    /// The same for each of a text's tokens. A character that spans several is shown with the last of them.
    pub fn spellings_in_a_row(&self, ids: impl Iterator<Item = u32>) -> impl Iterator<Item = String> {
        let mut bytes = Vec::new();
        ids.map(move |id| {
            bytes.extend_from_slice(self.spellings.get(id).unwrap_or_default());
            let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            let rest = bytes.split_off(bytes.len() - unfinished);
            String::from_utf8_lossy(&std::mem::replace(&mut bytes, rest)).into_owned()
        })
    }

    pub fn fingerprint(&self) -> u64 {
        xxh3_64(self.json.as_bytes()) ^ self.named_tokens
    }

    /// How many ids it has, and the sum of the CRC-32 of each id with its token. Python can check that against any
    /// tokenizer's `get_vocab()`.
    pub fn vocabulary_checksum(&self) -> (u32, u64) {
        let file: File = serde_json::from_str(&self.json).expect("it has been parsed before");
        let added = file.added_tokens().map(|token| (token.text, token.id));
        let tokens: HashMap<u32, &str> = file.vocabulary().chain(added).map(|(token, id)| (id, token)).collect();
        let checksum = |(id, token)| u64::from(crc32fast::hash(format!("{id} {token}").as_bytes()));
        (file.id_count(), tokens.into_iter().map(checksum).sum())
    }

    /// Where the text of a special token first lies in `text`.
    pub(crate) fn find_special(&self, text: &str) -> Option<Range<usize>> {
        self.special_tokens.find(text).map(|found| found.range())
    }

    pub(crate) fn ends_with_special(&self, text: &str) -> bool {
        self.special_tokens.find_iter(text).last().is_some_and(|found| found.end() == text.len())
    }

    /// The ids of a text, within what the post-processor adds.
    pub fn encode_wrapped(&self, text: &str) -> Result<Vec<u32>, Fault> {
        Ok([&self.prefix[..], &self.encode(text)?, &self.suffix].concat())
    }

    /// What the post-processor puts before a text, and after it.
    fn wrapping(&self) -> Result<(Vec<u32>, Vec<u32>), Fault> {
        // 1.x has a format of its own, which 0.23 cannot read.
        if let Some(Fast::Library(library)) = &self.fast
            && let Some(wrapping) = library.wrapping()
        {
            return Ok(wrapping);
        }
        self.frame(false)?.wrapping().ok_or_else(|| Fault::new("its post-processor does more than wrap a text"))
    }

    fn exact(&self) -> Result<&tokenizers_exact::Tokenizer, Fault> {
        let load = || {
            let mut exact: tokenizers_exact::Tokenizer = self.json.parse()?;
            exact.with_padding(None).with_truncation(None)?;
            Ok(exact)
        };
        self.exact
            .get_or_init(|| load().map_err(|e: tokenizers_exact::Error| e.to_string()))
            .as_ref()
            .map_err(Fault::new)
    }
}

fn tokenize(
    exact: &tokenizers_exact::Tokenizer,
    mut pieces: tokenizers_exact::PreTokenizedString,
) -> tokenizers_exact::Result<tokenizers_exact::Encoding> {
    use tokenizers_exact::{Model, OffsetType, PreTokenizer};
    if let Some(splitter) = exact.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| exact.get_model().tokenize(piece.get()))?;
    pieces.into_encoding(None, 0, OffsetType::Byte)
}
