//! Files that go with a prompt.

use std::path::Path;

use bytes::Bytes;

use crate::{
    Agent, Block, Context, Error, ErrorKind, Message, Result, State,
    backend::BackendErrorKind,
    path,
    tools::{images, read},
};

const FOLDER: &str = "attachments";
/// File systems take names of 255 bytes, and a number may have to be added.
const NAME_BYTES: usize = 240;
const ENDING_BYTES: usize = 16;

/// A file that goes with a prompt. See [`Agent::attach`].
#[derive(Clone, Debug)]
pub struct Attachment {
    pub(crate) name: String,
    pub(crate) content: Bytes,
}

impl Attachment {
    /// Makes an attachment. Of a name that has folders in it, only the last part counts. A very long
    /// name is shortened.
    pub fn new(name: &str, content: impl Into<Bytes>) -> Result<Self> {
        let last = name.rsplit(['/', '\\']).next().unwrap_or_default().trim();
        if matches!(last, "" | "." | "..") || last.contains(char::is_control) {
            return Err(Error::config(format!(
                "{:?} cannot be the name of an attachment; give a file's name, with no control characters",
                format!("{name:.100}")
            )));
        }
        Ok(Self { name: shortened(last), content: content.into() })
    }
}

impl Agent {
    /// Adds a file to `prompt`, which is about to be given to `state`.
    ///
    /// The file is saved in the folder `attachments` where the agent works, and the prompt says where it is. An
    /// image is also shown. An agent that cannot read files gets the file's text in the prompt instead.
    pub async fn attach(
        &self,
        attachment: Attachment,
        prompt: &mut Message,
        state: &State,
        context: &Context,
    ) -> Result<()> {
        let context = &self.step_context(state, context);
        let Attachment { name, content } = attachment;
        if self.0.backend.sandbox.is_none() && self.0.tools.names().all(|tool| tool != "read_file") {
            let shown = read::show_start(&name, content, context).await;
            prompt.blocks.push(Block::text(format!("[Attached: {name}]")));
            prompt.blocks.extend(shown.unwrap_or_else(|cause| vec![Block::text(format!("[{cause}]"))]));
            return Ok(());
        }
        let path = save(&name, &content, context)
            .await
            .map_err(|error| error.context(format!("cannot attach {name}")))?;
        prompt.blocks.push(Block::text(format!("[Attached: {path} ({} bytes)]", content.len())));
        if let Some(Ok((image, _))) = images::fit(content).await {
            prompt.blocks.push(image);
        }
        Ok(())
    }
}

/// Saves a file, and returns its path. It never replaces another file, and is safe to repeat.
async fn save(name: &str, content: &Bytes, context: &Context) -> Result<String> {
    let files = context.files();
    let folder = path::join(files.working_directory(), FOLDER);
    let listing = match files.ls(&folder, context).await {
        Ok(listing) if listing.truncated => {
            return Err(Error::new(ErrorKind::Other, format!("{folder} has too many files; delete some")));
        }
        Ok(listing) => listing.entries,
        Err(error) if error.kind() == BackendErrorKind::NotFound => Vec::new(),
        Err(error) => return Err(error.into()),
    };
    let sizes: std::collections::HashMap<_, _> =
        listing.iter().map(|entry| (path::name(&entry.path), entry.size)).collect();
    let mut number = 1;
    loop {
        let candidate = numbered(name, number);
        let path = path::join(&folder, &candidate);
        match sizes.get(&*candidate) {
            None => return Ok(files.write(&path, content.clone(), context).await.map(|()| path)?),
            Some(&size) if size == content.len() as u64 => {
                if files.download(&path, context).await.is_ok_and(|old| old == *content) {
                    return Ok(path);
                }
            }
            Some(_) => {}
        }
        number += 1;
    }
}

/// Gives `sales` and `.csv`.
fn split(name: &str) -> (&str, &str) {
    let ending = Path::new(name).extension().filter(|ending| ending.len() <= ENDING_BYTES);
    name.split_at(name.len() - ending.map_or(0, |ending| ending.len() + 1))
}

fn shortened(name: &str) -> String {
    let (stem, ending) = split(name);
    format!("{}{ending}", &stem[..stem.floor_char_boundary(NAME_BYTES - ending.len())])
}

/// Gives `sales.csv`, `sales-2.csv` and so on.
fn numbered(name: &str, number: u32) -> String {
    let (stem, ending) = split(name);
    if number == 1 { name.into() } else { format!("{stem}-{number}{ending}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_shortened_and_keeps_its_ending() {
        let name = |given: String| Attachment::new(&given, "").unwrap().name;
        assert_eq!(name("漢".repeat(80) + ".txt"), "漢".repeat(78) + ".txt");
        assert_eq!(name("a.".to_owned() + &"b".repeat(300)).len(), NAME_BYTES);
    }
}
