//! Parts of a state that the concurrent calls of one step can reach through their context.

use std::{
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A value behind a lock. All clones refer to the same value.
#[derive(Debug, Default)]
pub(crate) struct Handle<T>(Arc<Mutex<T>>);

impl<T> Handle<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A value that can be lent out as a [`Handle`]. Clones are copies, so that two states never share anything.
#[derive(Debug, Default)]
pub(crate) struct Owned<T>(Handle<T>);

impl<T> Owned<T> {
    pub(crate) fn share(&self) -> Handle<T> {
        self.0.clone()
    }
}

impl<T> Deref for Owned<T> {
    type Target = Handle<T>;

    fn deref(&self) -> &Handle<T> {
        &self.0
    }
}

impl<T: Clone> Clone for Owned<T> {
    fn clone(&self) -> Self {
        Self(Handle::new(self.lock().clone()))
    }
}

impl<T: Serialize> Serialize for Owned<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.lock().serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Owned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(|value| Self(Handle::new(value)))
    }
}
