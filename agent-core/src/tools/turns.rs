//! Bounds how many whole files are in memory for one user. One reply can ask to read many large ones.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, PoisonError, Weak},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Context, User};

const FILES_PER_USER: usize = 2;

type Turns = HashMap<(String, String), Weak<Semaphore>>;

/// Each user waits by themselves, so that one whose sandbox is slow holds up nobody else.
static TURNS: LazyLock<Mutex<Turns>> = LazyLock::new(Mutex::default);

pub(super) async fn wait(context: &Context) -> Option<OwnedSemaphorePermit> {
    of_user(context.get::<User>()?).acquire_owned().await.ok()
}

fn of_user(user: &User) -> Arc<Semaphore> {
    let mut all = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|_, turns| turns.strong_count() > 0);
    let entry = all.entry((user.tenant.clone(), user.name.clone())).or_default();
    let turns = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(FILES_PER_USER)));
    *entry = Arc::downgrade(&turns);
    turns
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_user_waits_only_for_their_own_files() {
        let turn = |name| wait(&Context::new().with(User::new("turns", name))).now_or_never();
        let held = [turn("ada"), turn("ada")];
        assert!(held.iter().all(Option::is_some) && turn("ada").is_none() && turn("bob").is_some());
        drop(held);
        assert!(turn("ada").is_some());
    }
}
