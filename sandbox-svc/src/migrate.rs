//! Moves a service from its data folder to Postgres and shared storage.

use crate::{
    Config, DataDir, Error, Identity, audit::Audit, domain::CallError, snapshots::SnapshotStorage,
    store::Store,
};

/// Copies all that `data` holds to the places that `config` names, and leaves `data` usable.
/// Returns how many rows each table has.
pub async fn migrate(data: &DataDir, config: &Config) -> Result<Vec<(&'static str, usize)>, Error> {
    let (Some(url), Some(identity), Some(location)) =
        (&config.database, &config.identity_dir, &config.snapshots)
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

    // The rows go last, so that after a failure the same command can run again.
    let from = SnapshotStorage::folder(data.snapshots())?;
    let to = SnapshotStorage::at(location)?;
    for id in source.snapshot_ids(true).await.map_err(CallError::from)? {
        to.copy_from(&from, &id).await?;
    }
    Ok(target.copy_from(&source).await.map_err(CallError::from)?)
}
