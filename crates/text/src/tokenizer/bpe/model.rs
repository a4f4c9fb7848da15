//! From one word to its ids.

use bitcannon::Span;
use foldhash::{HashMap, HashMapExt};

use super::alphabet::Alphabet;
use super::cache::WordCache;
use super::joins::Joins;
use super::merges::{Merges, Pairs};
use crate::tokenizer::bytes::ByteSpelling;
use crate::tokenizer::file::File;

pub(super) type TokenIds<'a> = HashMap<&'a str, u32>;

pub(super) struct Model {
    alphabet: Alphabet,
    merges: Merges,
    /// Under `ignore_merges`, a word that is a token is not merged. Otherwise this is empty.
    whole_words: HashMap<Box<[u8]>, u32>,
    /// A pattern makes one word of a whole Chinese clause, which never comes again. Its runs of joined characters do.
    joins: Option<Joins>,
}

#[derive(Default)]
pub(super) struct Workspace {
    pairs: Pairs,
    runs: Vec<Span>,
    /// It is apart from the words' cache, since a run is merged even if it is a token.
    run_cache: Option<WordCache>,
}

/// `None` if a token or an id is listed twice. Merges go by id, so they could then make what no token spells.
pub(super) fn token_ids<'a>(file: &'a File) -> Option<TokenIds<'a>> {
    let mut ids = TokenIds::with_capacity(file.vocabulary().size_hint().0);
    let mut is_taken = vec![false; file.id_count() as usize];
    for (token, id) in file.vocabulary() {
        if ids.insert(token, id).is_some() || std::mem::replace(&mut is_taken[id as usize], true) {
            return None;
        }
    }
    Some(ids)
}

impl Model {
    pub fn new(file: &File, token_ids: &TokenIds) -> Option<Self> {
        let is_bpe = file.model.options.get("type").is_none_or(|name| name == "BPE");
        if !is_bpe || file.model.is_set("continuing_subword_prefix") || file.model.is_set("end_of_word_suffix") {
            return None;
        }
        let merges = Merges::new(&file.model.merges.as_ref()?.0, token_ids)?;
        let mut whole_words = HashMap::new();
        if !file.is_byte_level() {
            return Some(Self {
                alphabet: Alphabet::of_characters(file, token_ids)?,
                merges,
                whole_words,
                joins: None,
            });
        }

        let takes_whole_words = file.model.is_set("ignore_merges");
        if takes_whole_words {
            whole_words.reserve(token_ids.len());
        }
        let spelling = ByteSpelling::new();
        let mut joins = Joins::none();
        let mut bytes = Vec::new();
        for (token, id) in file.vocabulary() {
            if spelling.decode(token, &mut bytes) {
                joins.add_token(&bytes);
                if takes_whole_words {
                    whole_words.insert(bytes[..].into(), id);
                }
            }
        }
        Some(Self { alphabet: Alphabet::of_bytes(file, token_ids), merges, whole_words, joins: Some(joins) })
    }

    /// Appends the word's ids. It is `None` if the word needs the unknown token.
    pub fn encode(&self, word: &str, workspace: &mut Workspace, ids: &mut Vec<u32>) -> Option<()> {
        if let Some(&id) = self.whole_words.get(word.as_bytes()) {
            ids.push(id);
            return Some(());
        }
        let Workspace { pairs, runs, run_cache } = workspace;
        if let Some(joins) = &self.joins
            && !word.is_ascii()
            && self.alphabet.has_every_byte_of(word)
        {
            runs.resize(word.len().max(runs.len()), Span::default());
            let count = joins.split(word, runs);
            if count > 1 {
                let merge = |run: &str, ids: &mut Vec<u32>| self.merge(run, pairs, ids);
                return run_cache.get_or_insert_default().encode(word, &runs[..count], ids, merge);
            }
        }
        self.merge(word, pairs, ids)
    }

    /// The same under a byte-level vocabulary, for a word that may start or end within a character.
    pub fn encode_bytes(&self, word: &[u8], workspace: &mut Workspace, ids: &mut Vec<u32>) -> Option<()> {
        if let Ok(word) = str::from_utf8(word) {
            return self.encode(word, workspace, ids);
        }
        if let Some(&id) = self.whole_words.get(word) {
            ids.push(id);
            return Some(());
        }
        let start = ids.len();
        self.alphabet.spell_bytes(word, ids)?;
        self.merge_from(start, &mut workspace.pairs, ids);
        Some(())
    }

    fn merge(&self, word: &str, pairs: &mut Pairs, ids: &mut Vec<u32>) -> Option<()> {
        let start = ids.len();
        self.alphabet.spell(word, ids)?;
        self.merge_from(start, pairs, ids);
        Some(())
    }

    fn merge_from(&self, start: usize, pairs: &mut Pairs, ids: &mut Vec<u32>) {
        let count = self.merges.apply(&mut ids[start..], pairs);
        ids.truncate(start + count);
    }
}
