//! How vocabularies write spaces and bytes.

/// How SentencePiece writes a space.
pub(super) const SPACE: char = '▁';
pub(super) const BYTE_OPENING: &str = "<0x";

/// The character that a byte-level vocabulary writes for each byte.
pub(super) fn byte_characters() -> impl Iterator<Item = char> {
    let mut stand_ins = '\u{100}'..;
    (0..=255u8).map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
        _ => stand_ins.next().expect("there are characters enough"),
    })
}

/// The way back from [`byte_characters`].
pub(super) struct ByteSpelling([Option<u8>; 0x200]);

impl ByteSpelling {
    pub fn new() -> Self {
        let mut bytes = [None; 0x200];
        for (character, byte) in byte_characters().zip(0..=255) {
            bytes[character as usize] = Some(byte);
        }
        Self(bytes)
    }

    /// Replaces `bytes` with the token's. Returns whether each of its characters stands for one.
    pub fn decode(&self, token: &str, bytes: &mut Vec<u8>) -> bool {
        let mut is_whole = true;
        bytes.clear();
        for character in token.chars() {
            match self.0.get(character as usize) {
                Some(&Some(byte)) => bytes.push(byte),
                _ => is_whole = false,
            }
        }
        is_whole
    }
}

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix(BYTE_OPENING)?.strip_suffix('>')?, 16).ok()
}
