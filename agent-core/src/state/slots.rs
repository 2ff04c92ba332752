//! Typed values that tools and middleware keep in a state.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Error, ErrorKind, Result};

/// A value that lives in a [`State`](crate::State), and is saved with it. Each thread and each
/// subagent has its own.
pub trait Slot: Serialize + DeserializeOwned + Default {
    /// Its name in a saved state. Those that start with `berth.` are taken.
    const KEY: &'static str;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Slots(pub(crate) BTreeMap<String, Arc<Value>>);

impl Slots {
    pub(crate) fn get<T: Slot>(&self) -> Result<T> {
        self.0
            .get(T::KEY)
            .map_or_else(|| Ok(T::default()), |value| T::deserialize(&**value).map_err(unfit::<T>))
    }

    pub(crate) fn set<T: Slot>(&mut self, value: &T) -> Result<()> {
        match serde_json::to_value(value).map_err(unfit::<T>)? {
            Value::Null => self.remove::<T>(),
            value => drop(self.0.insert(T::KEY.into(), Arc::new(value))),
        }
        Ok(())
    }

    pub(crate) fn remove<T: Slot>(&mut self) {
        self.0.remove(T::KEY);
    }

    pub(crate) fn copy<T: Slot>(&mut self, from: &Self) {
        self.0.extend(from.0.get(T::KEY).map(|value| (T::KEY.into(), value.clone())));
    }
}

fn unfit<T: Slot>(error: serde_json::Error) -> Error {
    let message = format!(
        "the state's value {:?} does not fit its type ({error}); give new fields a default, or use a new key",
        T::KEY
    );
    Error::new(ErrorKind::Storage, message)
}
