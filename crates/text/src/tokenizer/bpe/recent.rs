//! The ids of the pieces that one thread has lately met between added tokens. A template's own text, a system prompt and
//! a list of tools come again in every row.

const SLOTS: usize = 64;
const LONGEST_PIECE_BYTES: usize = 16 << 10;

/// A piece's length picks its slot, so a new piece costs no hash.
pub(super) struct RecentPieces([Slot; SLOTS]);

#[derive(Default)]
struct Slot {
    text: String,
    ids: Vec<u32>,
}

impl RecentPieces {
    pub fn none() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }

    /// Appends the ids of a piece. `encode_piece` appends those of one that is not here, or fails.
    pub fn encode(
        &mut self,
        piece: &str,
        ids: &mut Vec<u32>,
        encode_piece: impl FnOnce(&mut Vec<u32>) -> Option<()>,
    ) -> Option<()> {
        let slot = &mut self.0[piece.len() % SLOTS];
        if slot.text == piece {
            ids.extend(&slot.ids);
            return Some(());
        }
        let start = ids.len();
        encode_piece(ids)?;
        if piece.len() <= LONGEST_PIECE_BYTES {
            piece.clone_into(&mut slot.text);
            ids[start..].clone_into(&mut slot.ids);
        }
        Some(())
    }
}
