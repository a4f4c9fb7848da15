//! How a mixture chooses each row's experts.

/// How a row's logits choose its experts and weigh them. Ties go to the lower expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub top_k: usize,
    pub scores: RouterScores,
    /// Whether the weights of a row's experts are made to sum to one.
    pub normalizes: bool,
    /// The experts are cut into `groups`, and a row chooses within the `top_groups` whose two best score highest.
    pub groups: usize,
    pub top_groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouterScores {
    Softmax,
    Sigmoid,
}
