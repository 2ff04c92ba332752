//! Which snapshots use which chunks. Each chunk is charged to one of its users, its holder.
//!
//! A snapshot takes up a chunk and lets go of one in transactions that run alone. So a chunk that has lost its
//! last user never gets another, and its file can be deleted at any later time.

use std::collections::HashMap;

use berth_database::{Transaction, sql};

use super::{Result, Snapshot, Store};
use crate::storage::chunks::Chunk;

/// How many chunks one transaction adds, so that no other waits for long.
const AT_ONCE: usize = 200;

async fn add_use(transaction: &mut Transaction, snapshot: &str, chunk: &str) -> Result<()> {
    sql!("INSERT INTO chunk_uses VALUES ($1, $2) ON CONFLICT DO NOTHING", chunk, snapshot)
        .run(transaction)
        .await?;
    Ok(())
}

impl Store {
    /// Has the snapshot use the chunks with these hashes that its tenant has, and returns the name and the stored
    /// size of each. The chunks of a snapshot that is not ready may not have been written yet, and are left out.
    pub(crate) async fn share_chunks(
        &self,
        snapshot: &Snapshot,
        hashes: &[&str],
    ) -> Result<Vec<Option<(String, i64)>>> {
        let select = "SELECT chunks.name, chunks.stored_bytes FROM chunks JOIN snapshots ON snapshots.id = holder \
            WHERE chunks.tenant = $1 AND hash = $2 AND ready LIMIT 1";
        let mut transaction = self.begin().await?;
        let mut shared = Vec::new();
        for hash in hashes {
            let found: Option<(String, i64)> =
                sql!(select, &snapshot.tenant, *hash).first(&mut transaction).await?;
            if let Some((name, _)) = &found {
                add_use(&mut transaction, &snapshot.id, name).await?;
            }
            shared.push(found);
        }
        transaction.commit().await?;
        Ok(shared)
    }

    /// Records that a snapshot uses these chunks. It becomes the holder of those that are new.
    pub(crate) async fn add_chunks(&self, snapshot: &Snapshot, chunks: &[Chunk]) -> Result<()> {
        for batch in chunks.chunks(AT_ONCE) {
            let mut transaction = self.begin().await?;
            for chunk in batch {
                let insert = "INSERT INTO chunks VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
                sql!(
                    insert,
                    &chunk.name,
                    &snapshot.tenant,
                    chunk.hash(),
                    chunk.stored_bytes as i64,
                    &snapshot.id
                )
                .run(&mut transaction)
                .await?;
                add_use(&mut transaction, &snapshot.id, &chunk.name).await?;
            }
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Charges a snapshot for exactly the chunks that it holds.
    pub(crate) async fn charge_for_chunks(&self, id: &str) -> Result<()> {
        let update = "UPDATE snapshots SET stored_bytes = \
            (SELECT coalesce(sum(stored_bytes), 0) FROM chunks WHERE holder = $1) WHERE id = $1";
        sql!(update, id).run(&self.pool).await?;
        Ok(())
    }

    /// Keeps later snapshots from sharing a chunk whose file is missing or damaged.
    pub(crate) async fn distrust_chunk(&self, name: &str) -> Result<()> {
        sql!("UPDATE chunks SET hash = '' WHERE name = $1", name).run(&self.pool).await?;
        Ok(())
    }

    /// Deletes a snapshot's row. Each chunk that it held goes to another user, if there is one.
    pub(crate) async fn remove_snapshot(&self, id: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        sql!("DELETE FROM chunk_uses WHERE snapshot = $1", id).run(&mut transaction).await?;
        let pass_on = "UPDATE chunks SET holder = coalesce((SELECT min(snapshot) FROM chunk_uses WHERE chunk = name), '') \
            WHERE holder = $1 RETURNING holder, stored_bytes";
        let mut charges: HashMap<String, i64> = HashMap::new();
        for (holder, bytes) in sql!(pass_on, id).all::<(String, i64)>(&mut transaction).await? {
            *charges.entry(holder).or_default() += bytes;
        }
        for (holder, bytes) in charges {
            let charge = "UPDATE snapshots SET stored_bytes = stored_bytes + $2 WHERE id = $1";
            sql!(charge, holder, bytes).run(&mut transaction).await?;
        }
        sql!("DELETE FROM snapshots WHERE id = $1", id).run(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Lists some of the chunks that no snapshot uses.
    pub(crate) async fn unused_chunks(&self) -> Result<Vec<String>> {
        Ok(sql!("SELECT name FROM chunks WHERE holder = '' LIMIT $1", AT_ONCE as i64).all(&self.pool).await?)
    }

    /// Deletes the rows of unused chunks whose files have been deleted.
    pub(crate) async fn forget_chunks(&self, names: &[String]) -> Result<()> {
        let mut transaction = self.begin().await?;
        for name in names {
            sql!("DELETE FROM chunks WHERE name = $1", name).run(&mut transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}
