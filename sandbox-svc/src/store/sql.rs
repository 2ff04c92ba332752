//! The parts of `berth_database` that the store's queries are written with.

pub(super) use berth_database::{FromRow, Row, Target as On, Transaction as Work, sql};
