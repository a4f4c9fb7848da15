//! Scripts that put no spaces between words.

/// Each such character counts as a word.
pub fn is_unspaced(character: char) -> bool {
    matches!(character,
        '\u{e00}'..='\u{109f}' // Thai, Lao, Tibetan and Myanmar
        | '\u{1780}'..='\u{17ff}' // Khmer
        | '\u{3001}'..='\u{3003}' | '\u{ff01}'..='\u{ff0f}' | '\u{ff1a}'..='\u{ff20}' // Full-width punctuation
        | '\u{3005}'..='\u{312f}' | '\u{31f0}'..='\u{31ff}' | '\u{ff66}'..='\u{ff9f}' // Kana and Bopomofo
        | '\u{3400}'..='\u{a4cf}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}' // Han and Yi
    )
}
