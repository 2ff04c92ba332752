//! Sets up a sandbox's Linux system. The guest does each of these steps where it has the rights, and the
//! service does it otherwise.

pub mod accounts;
pub mod machine;
pub mod switch_root;
