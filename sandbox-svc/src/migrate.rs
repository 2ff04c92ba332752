//! Moves a service from its data folder to Postgres and shared storage.

use std::sync::Arc;

use crate::{
    Config, DataDir, Error, Identity,
    audit::Audit,
    domain::CallError,
    replicas::Replicas,
    runtime,
    snapshots::{self, SnapshotLimits, Snapshots, place},
    storage::Storage,
    store::{Form, Store},
};

/// Copies all that `data` holds to the places that `config` names, and leaves `data` usable.
/// Returns how many rows each table has.
pub async fn migrate(data: &DataDir, config: &Config) -> Result<Vec<(&'static str, usize)>, Error> {
    let (Some(url), Some(identity), Some(_)) = (&config.database, &config.identity_dir, &config.snapshots)
    else {
        return Err(Error(
            "the config must say where things go; set `database`, `identity_dir` and `snapshots`".into(),
        ));
    };
    if !data.database().exists() {
        return Err(Error(format!(
            "{} has no database; name the service's folder with --data-dir",
            data.path().display()
        )));
    }
    let _lock = data.hold().await?;
    let source = Store::open(Some(&data.database())).await?;
    let target = Store::connect(&url.0).await?;
    if !target.is_unused().await.map_err(CallError::from)? {
        return Err(Error("a service has used that Postgres database already; name an empty one".into()));
    }
    // The keys must move too, because new ones could decrypt none of the stored secrets.
    let identity = Identity::new(identity);
    if data.identity().has_keys() {
        identity.copy_from(&data.identity())?;
    } else if !identity.has_keys() {
        return Err(Error(
            "the data folder has no keys.json; set `identity_dir` to the folder that the service used".into(),
        ));
    }
    Audit::replay(&source, data.path()).await?;

    // The snapshots change their form on the way, which is noted in a copy so that `data` stays as it is.
    let scratch = tempfile::tempdir_in(data.path()).map_err(|cause| data.unusable(cause))?;
    let moved = source.copy_to_file(&scratch.path().join("berth.db")).await?;
    let storage = place::open(config, data).await?;
    snapshots_in(data, &source, config).await?.copy_to(&moved, &storage).await?;
    // The rows go last, so that after a failure the same command can run again.
    Ok(target.copy_from(&moved).await.map_err(CallError::from)?)
}

/// Opens the snapshots of the service that has used `data`.
async fn snapshots_in(data: &DataDir, store: &Store, config: &Config) -> Result<Arc<Snapshots>, Error> {
    let replicas = Replicas::connect(store.clone()).await?;
    let mut runtime = None;
    if store
        .all_snapshots()
        .await
        .map_err(CallError::from)?
        .iter()
        .any(|snapshot| snapshot.form == Form::Disk)
    {
        let instance = config.instance_in(&data.identity())?;
        let mut on_docker = config.clone();
        on_docker.kubernetes = None;
        let docker = runtime::connect(&on_docker, instance.as_str(), false, Some(replicas.clone())).await;
        runtime = Some(docker.map_err(CallError::from)?.into());
    }
    Ok(Snapshots::new(snapshots::Dependencies {
        store: store.clone(),
        replicas,
        runtime,
        storage: Some(Storage::folder(data.snapshots())),
        may_stay_on_host: false,
        limits: SnapshotLimits::of(config),
    }))
}
