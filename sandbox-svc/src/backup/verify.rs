//! Reads all of each backup, and checks it against its hashes.

use std::{collections::HashMap, io};

use futures_util::{StreamExt, stream};

use super::{Progress, Repository, Summary, index::Part};
use crate::{Error, storage::is_damage};

const READS_AT_ONCE: usize = 4;

impl Repository {
    /// Checks one backup or all, and returns each with its problems. A chunk is read once however many use it.
    pub async fn verify(&self, only: Option<&str>, progress: &dyn Progress) -> Result<Vec<Summary>, Error> {
        let ids = match only {
            Some(id) => vec![self.choose(Some(id)).await?],
            None => self.choose(None).await.and(self.ids().await)?,
        };
        let mut faults = HashMap::new();
        let mut summaries = Vec::new();
        for id in ids {
            let index = match self.index(&id).await? {
                Ok(index) => index,
                Err(problem) => {
                    summaries.push(Summary { id, problems: vec![problem], ..Summary::default() });
                    continue;
                }
            };
            let mut summary = index.summary(&id);
            let total = index.parts().count();
            for (done, part) in index.parts().enumerate() {
                progress.parts(done, total);
                let fault = self.find_fault(part, &mut faults, progress).await.map_err(self.failed())?;
                summary.problems.extend(fault.map(|fault| format!("{} is damaged: {fault}", part.title)));
            }
            summaries.push(summary);
        }
        Ok(summaries)
    }

    /// Returns the id that was asked for if there is such a backup, and otherwise that of the newest.
    pub(super) async fn choose(&self, asked: Option<&str>) -> Result<String, Error> {
        let mut ids = self.ids().await?;
        ids.retain(|id| asked.is_none_or(|asked| asked == id));
        ids.pop().ok_or_else(|| {
            Error(match asked {
                Some(id) => format!("{} has no backup {id:?}; `berth backup ls` lists them", self.name),
                None => {
                    format!("{} has no backup: the first was cut short, or is still being made", self.name)
                }
            })
        })
    }

    /// `faults` has an entry for each chunk that has been read, with its fault if it has one.
    async fn find_fault(
        &self,
        part: &Part,
        faults: &mut HashMap<String, Option<String>>,
        progress: &dyn Progress,
    ) -> io::Result<Option<String>> {
        let manifest = match self.manifest(part).await {
            Err(cause) if is_damage(&cause) => return Ok(Some(cause.to_string())),
            manifest => manifest?,
        };
        if manifest.iter().map(|chunk| chunk.bytes).sum::<u64>() != part.size {
            return Ok(Some("its size is wrong".into()));
        }
        let mut unread = manifest.clone();
        unread.retain(|chunk| {
            !faults.contains_key(&chunk.name) && faults.insert(chunk.name.clone(), None).is_none()
        });
        let mut reads =
            stream::iter(unread).map(|chunk| self.storage.get_chunk(chunk)).buffer_unordered(READS_AT_ONCE);
        while let Some(read) = reads.next().await {
            match read {
                Ok((_, piece)) => progress.bytes(piece.len() as u64),
                Err(unreadable) if is_damage(&unreadable.cause) => {
                    faults.insert(unreadable.name, Some(unreadable.cause.to_string()));
                }
                Err(unreadable) => return Err(unreadable.cause),
            }
        }
        Ok(manifest.iter().find_map(|chunk| faults[&chunk.name].clone()))
    }
}
