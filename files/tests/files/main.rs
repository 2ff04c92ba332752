//! Tests of the public API, in one binary so that they link once.

mod delete;
mod edit;
mod fuzz;
mod glob;
mod grep;
mod paths;
mod properties;
mod read;
mod snapshot;
mod support;
mod tree;
mod untrusted_tar;
mod write;
