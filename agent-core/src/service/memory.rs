//! The application's calls on a user's memory, and the task that keeps its index up to date.

use std::{convert::Infallible, time::Duration};

use berth_proto::{
    limits::CONTENT_BYTES,
    v1::{self, Reason},
};
use bytes::Bytes;
use tracing::{info, warn};

use super::{Caller, Core, ServiceError, ServiceResult, limits::over_limit, threads::page};
use crate::{
    Context, Embedder, ErrorKind, MemorySearch, SearchHit, Store,
    backend::{BackendError, BackendErrorKind, FILE_BYTES, Files, StoreFiles},
    middleware::memory_search::{MOST_HITS, USUAL_HITS},
    path,
    storage::IndexModel,
};

const FILES_AT_ONCE: usize = 1000;
const LOOK_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// One user's files on one route.
struct Route {
    prefix: String,
    namespace: Vec<String>,
    files: StoreFiles,
}

impl Route {
    fn failure(&self, error: BackendError) -> ServiceError {
        let reason = match error.kind() {
            BackendErrorKind::NotFound => Reason::FileNotFound,
            BackendErrorKind::Unavailable => Reason::Internal,
            _ => Reason::InvalidPath,
        };
        ServiceError::new(reason, format!("in {}: {error}", self.prefix))
    }
}

/// Returns the index of the route that a path is on, and the rest of the path.
fn locate(routes: &[Route], path: &str) -> ServiceResult<(usize, String)> {
    let absolute = path::absolute("/", path)
        .map_err(|error| ServiceError::new(Reason::InvalidPath, error.to_string()))?;
    // The routes are sorted, so the last one that fits is the longest.
    let found =
        routes.iter().enumerate().rev().find_map(|(index, route)| {
            Some((index, path::join("/", path::inside(&route.prefix, &absolute)?)))
        });
    found.ok_or_else(|| {
        let prefixes: Vec<_> = routes.iter().map(|route| format!("{}/", route.prefix)).collect();
        let message = format!("{path:?} is not in the memory; start it with {}", prefixes.join(" or "));
        ServiceError::new(Reason::InvalidPath, message)
    })
}

impl Core {
    fn memory_of(&self, caller: &Caller, user: String) -> ServiceResult<Vec<Route>> {
        // The agent's permissions may keep a user from files in their own memory.
        caller.require_application("manage memory")?;
        let user =
            caller.user(user)?.ok_or_else(|| ServiceError::invalid("name the user whose memory it is"))?;
        if self.memory_routes.is_empty() {
            let message =
                "no agent has a memory; add a route such as \"/memories/\" = \"store\" to the config";
            return Err(ServiceError::new(Reason::Unsupported, message));
        }
        let route = |prefix: &String| {
            let namespace = vec![caller.tenant.clone(), user.clone(), prefix.clone()];
            let fixed = namespace.clone();
            let files = StoreFiles::new(self.store.clone(), move |_| Some(fixed.clone()));
            Route { prefix: prefix.clone(), namespace, files }
        };
        Ok(self.memory_routes.iter().map(route).collect())
    }

    pub(super) async fn list_memory(
        &self,
        caller: &Caller,
        request: v1::ListMemoryRequest,
    ) -> ServiceResult<v1::ListMemoryResponse> {
        let size = page(request.page_size, "")?.0 as usize;
        let mut files = Vec::new();
        for Route { prefix, namespace, .. } in self.memory_of(caller, request.user)? {
            files.extend(self.store.list(&namespace, "").await?.into_iter().map(|item| v1::MemoryFile {
                path: path::join(&prefix, &item.key),
                size_bytes: item.size,
                modified_at: item.modified.map(Into::into),
            }));
        }
        files.retain(|file| file.path > request.page_token);
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let next_page_token = if files.len() > size { files[size - 1].path.clone() } else { String::new() };
        files.truncate(size);
        Ok(v1::ListMemoryResponse { files, next_page_token })
    }

    pub(super) async fn read_memory(
        &self,
        caller: &Caller,
        request: v1::ReadMemoryRequest,
    ) -> ServiceResult<Bytes> {
        let routes = self.memory_of(caller, request.user)?;
        let (index, path) = locate(&routes, &request.path)?;
        let route = &routes[index];
        let content =
            route.files.download(&path, &Context::new()).await.map_err(|error| route.failure(error))?;
        if content.len() > CONTENT_BYTES {
            return Err(ServiceError::new(Reason::TooLarge, format!("{:?} is over 16 MiB", request.path)));
        }
        Ok(content)
    }

    pub(super) async fn write_memory(
        &self,
        caller: &Caller,
        request: v1::WriteMemoryRequest,
    ) -> ServiceResult<()> {
        let user = request.user.clone();
        let routes = self.memory_of(caller, request.user)?;
        if request.files.len() > FILES_AT_ONCE
            || request.files.values().any(|content| content.len() > CONTENT_BYTES)
        {
            let message =
                format!("one call writes at most {FILES_AT_ONCE} files, each of up to 16 MiB; make several");
            return Err(ServiceError::new(Reason::TooLarge, message));
        }
        self.check_size(Default::default()).await?;
        self.check_bytes(&caller.tenant, &user).await?;
        let mut by_route = vec![std::collections::BTreeMap::new(); routes.len()];
        for (path, content) in request.files {
            let (index, path) = locate(&routes, &path)?;
            by_route[index].insert(path, content);
        }
        for (route, files) in routes.iter().zip(&by_route).filter(|(_, files)| !files.is_empty()) {
            let old = self.store.list(&route.namespace, "").await?;
            let kept = old.iter().filter(|item| !files.contains_key(&item.key)).map(|item| item.size);
            let sizes = kept.chain(files.values().map(|content: &Bytes| content.len() as u64));
            let most = self.limits.bytes_per_store;
            if sizes.map(|size| size + FILE_BYTES).sum::<u64>() > most {
                let problem = format!("the user's {} would pass its limit of {most} bytes", route.prefix);
                let message = over_limit(&problem, "delete some files", "bytes_per_store");
                return Err(ServiceError::new(Reason::QuotaExceeded, message));
            }
        }
        for (route, files) in routes.iter().zip(by_route) {
            for (path, content) in files {
                route
                    .files
                    .write(&path, content, &Context::new())
                    .await
                    .map_err(|error| route.failure(error))?;
            }
        }
        Ok(())
    }

    pub(super) async fn delete_memory(
        &self,
        caller: &Caller,
        request: v1::DeleteMemoryRequest,
    ) -> ServiceResult<()> {
        let user = request.user.clone();
        let routes = self.memory_of(caller, request.user)?;
        if request.path == "/" {
            self.store.remove_namespaces(&[&caller.tenant, &user]).await?;
        } else {
            let (index, path) = locate(&routes, &request.path)?;
            let deleted = routes[index].files.delete(&path, &Context::new()).await;
            if let Some(error) = deleted.err().filter(|error| error.kind() != BackendErrorKind::NotFound) {
                return Err(routes[index].failure(error));
            }
        }
        Ok(self.store.scrub().await?)
    }

    pub(super) async fn search_memory(
        &self,
        caller: &Caller,
        request: v1::SearchMemoryRequest,
    ) -> ServiceResult<v1::SearchMemoryResponse> {
        let routes = self.memory_of(caller, request.user)?;
        let unset = || {
            ServiceError::new(
                Reason::Unsupported,
                "there is no embedding model; add [embeddings] to the config",
            )
        };
        let search = MemorySearch::new(self.embedder.clone().ok_or_else(unset)?);
        let search =
            routes.into_iter().fold(search, |search, route| search.route(&route.prefix, route.files));
        let limit = if request.limit == 0 { USUAL_HITS } else { MOST_HITS.min(request.limit as usize) };
        let found =
            search.search(&request.query, limit, &Context::new()).await.map_err(|error| {
                match error.kind() {
                    ErrorKind::Config => ServiceError::invalid(error.to_string()),
                    _ => error.into(),
                }
            })?;
        let describe =
            |SearchHit { key, line, text, score }| v1::MemoryMatch { path: key, line, text, score };
        Ok(v1::SearchMemoryResponse {
            matches: found.hits.into_iter().map(describe).collect(),
            unsearched_files: found.unsearched,
        })
    }

    /// Indexes what is written, so that a search seldom has to.
    pub(super) async fn keep_index(&self) -> Infallible {
        let Some(embedder) = &self.embedder else { return std::future::pending().await };
        let mut has_warned = false;
        loop {
            let Err(error) = self.index_until_failure(&**embedder, &mut has_warned).await;
            if !std::mem::replace(&mut has_warned, true) {
                warn!(
                    "cannot index memory, which is stored all the same and will be indexed later: {}",
                    error.message()
                );
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn index_until_failure(
        &self,
        embedder: &dyn Embedder,
        has_warned: &mut bool,
    ) -> ServiceResult<Infallible> {
        // An upgrade may still have to rename the store's namespaces.
        self.own_token().await?;
        let model = IndexModel::ask(embedder).await?;
        loop {
            // Otherwise each replica would pay for the same embeddings.
            let alone = self.lock_named("[\"index\"]").await?;
            while self.store.index_more(None, &model).await? {}
            drop(alone);
            if std::mem::take(has_warned) {
                info!("memory is indexed again");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
