//! The hosts that a tenant has narrowed a key to, kept for the key's next sandbox. Otherwise the key's
//! own token could get the template's list back by destroying its sandbox.

use std::time::SystemTime;

use berth_database::{Transaction, sql};

use super::{Owner, Record, Result, Store, erasures, from_json, json};
use crate::domain::Rule;

/// Keeps the narrowed hosts of a sandbox that has been destroyed.
pub(super) async fn keep(transaction: &mut Transaction, record: &Record) -> Result<()> {
    let Owner { tenant, key } = &record.owner;
    sql!("DELETE FROM narrowings WHERE tenant = $1 AND key = $2", tenant, key).run(&mut *transaction).await?;
    let made_at = record.details.created_at.unwrap_or(SystemTime::UNIX_EPOCH);
    // The front door for E2B makes up a key for each sandbox, which no later one has.
    let is_single_use = record.details.e2b_user && key.starts_with("e2b-");
    if let Some(hosts) = record.details.granted_hosts().filter(|_| !is_single_use)
        && !erasures::is_erased((&mut *transaction).into(), &record.owner, made_at).await?
    {
        sql!("INSERT INTO narrowings VALUES ($1, $2, $3)", tenant, key, json(hosts)).run(transaction).await?;
    }
    Ok(())
}

impl Store {
    pub(crate) async fn narrowing(&self, owner: &Owner) -> Result<Option<Vec<Rule>>> {
        let select = "SELECT hosts FROM narrowings WHERE tenant = $1 AND key = $2";
        let hosts: Option<String> = sql!(select, &owner.tenant, &owner.key).first(&self.pool).await?;
        Ok(hosts.as_deref().map(from_json).transpose()?)
    }

    pub(crate) async fn count_narrowings(&self, tenant: &str) -> Result<i64> {
        Ok(sql!("SELECT count(*) FROM narrowings WHERE tenant = $1", tenant).one(&self.readers).await?)
    }
}
