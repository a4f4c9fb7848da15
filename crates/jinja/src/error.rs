//! Why a template cannot be compiled or rendered.

pub type Result<T> = std::result::Result<T, Error>;

/// It is boxed, so that a result is no larger than a value.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.cause)]
pub struct Error(Box<Located>);

#[derive(Debug)]
struct Located {
    cause: Cause,
    line: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("it is over the limit of {} steps", crate::MAX_STEPS)]
    OutOfSteps,
    #[error("its output is over the limit")]
    OutputTooLong,
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    #[cold]
    pub fn invalid(detail: impl ToString) -> Self {
        Cause::Invalid(detail.to_string()).into()
    }

    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }

    pub fn line(&self) -> Option<usize> {
        self.0.line
    }

    /// The innermost statement gives the line.
    pub(crate) fn at(mut self, line: usize) -> Self {
        self.0.line.get_or_insert(line);
        self
    }

    /// An error of the parser, with its line.
    pub(crate) fn syntax(error: minijinja::Error) -> Self {
        let line = error.line();
        let mut own = Self::from(error);
        own.0.line = line;
        own
    }
}

impl From<Cause> for Error {
    #[cold]
    fn from(cause: Cause) -> Self {
        Self(Box::new(Located { cause, line: None }))
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        match error.kind() {
            minijinja::ErrorKind::OutOfFuel => Cause::OutOfSteps.into(),
            kind => Self::invalid(error.detail().map_or_else(|| kind.to_string(), str::to_owned)),
        }
    }
}
