//! The interpreter, which runs cells of Python and keeps their variables.
//!
//! Each *context* has its own variables, in a Python process that is called its *kernel*. A *cell* is a process like
//! any command, with an id, output and an end, except that its context's kernel does the work.

mod cell;
mod contexts;
mod kernel;

pub(super) use self::{
    cell::{CellJob, drive},
    contexts::Contexts,
};
