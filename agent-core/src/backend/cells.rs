//! Turns a cell's results into what a model can read: text and images.

use berth_client::{CellError, CellResult};

use super::{Bytes, Execution};

/// The one format of a result that a model gets.
pub(super) enum Shown {
    Text(String),
    Image(Bytes),
}

impl From<CellResult> for Shown {
    fn from(result: CellResult) -> Self {
        if let Some(image) = result.png.or(result.jpeg) {
            return Self::Image(image);
        }
        // The text of an object that is made for display only names its class.
        let is_placeholder = result.text.as_ref().is_none_or(|text| text.starts_with("<IPython."));
        let rich =
            result.markdown.or(result.latex).or(result.json).or(result.html).filter(|_| is_placeholder);
        Self::Text(rich.or(result.text).unwrap_or_default())
    }
}

impl Shown {
    pub(super) fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Image(image) => image.len(),
            }
    }
}

/// Adds a cell's results and its error to what it printed.
pub(super) fn complete(mut execution: Execution, results: Vec<Shown>, error: Option<CellError>) -> Execution {
    let traceback = error.map(|CellError { name, value, traceback, .. }| match traceback.contains(&name) {
        true => Shown::Text(traceback),
        false => Shown::Text(format!("{name}: {value}")),
    });
    for shown in results.into_iter().chain(traceback) {
        match shown {
            Shown::Image(image) => execution.images.push(image),
            Shown::Text(text) => {
                if !execution.output.is_empty() && !execution.output.ends_with('\n') {
                    execution.output.push('\n');
                }
                execution.output += &text;
            }
        }
    }
    execution
}
